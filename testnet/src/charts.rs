//! Bar and line charts, as SVG.

use plotters::{
    coord::{Shift, types::RangedCoordf64},
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::{
    report::{Report, Slot},
    statistics::{MedianRange, format_number},
};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type DrawResult = Result<(), DrawingAreaErrorKind<std::io::Error>>;

const WIDTH: u32 = 520;
const FONT: &str = "sans-serif";

/// Selects a strategy's colour from a colour-blind-safe palette.
fn select_color(name: &str) -> RGBColor {
    match name {
        _ if name.contains("best case") => RGBColor(0, 158, 115),
        _ if name.contains("Lighthouse") => RGBColor(230, 159, 0),
        _ if name.starts_with("gossipsub") => RGBColor(204, 121, 167),
        _ if name.contains("always") => RGBColor(86, 180, 233),
        _ if name.contains("narrow") => RGBColor(120, 200, 160),
        _ if name.contains("bucket") => RGBColor(230, 159, 0),
        _ if name.starts_with("iterative") => RGBColor(0, 114, 178),
        _ if name.starts_with("recursive") => RGBColor(213, 94, 0),
        _ if name.starts_with("per-key") => RGBColor(0, 158, 115),
        _ if name.starts_with("libp2p") => RGBColor(204, 121, 167),
        _ => RGBColor(140, 140, 140),
    }
}

fn draw_svg(
    title: &str,
    height: u32,
    draw: impl FnOnce(&Area<'_>) -> DrawResult,
) -> Option<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE).ok()?;
    area.draw(&Text::new(title, (8, 8), (FONT, 18).into_font().style(FontStyle::Bold))).ok()?;
    draw(&area.margin(34, 4, 4, 16)).and_then(|()| area.present()).ok()?;
    drop(area);
    Some(svg)
}

/// Draws one bar for each median, with a whisker for its range. `None` if `bars` is empty.
pub(crate) fn draw_bars(title: &str, bars: &[(String, MedianRange)]) -> Option<String> {
    const ROW_HEIGHT: i32 = 26;
    const LABEL_WIDTH: i32 = 160;
    let max_value = bars.iter().map(|(_, value)| value.max).reduce(f64::max)?;
    let project_x = |value: f64| {
        LABEL_WIDTH + (value / max_value * f64::from(WIDTH as i32 - LABEL_WIDTH - 80)) as i32
    };
    draw_svg(title, 42 + ROW_HEIGHT as u32 * bars.len() as u32, |area| {
        for ((name, value), y) in bars.iter().zip((0..).map(|row| row * ROW_HEIGHT)) {
            let corners = [
                (LABEL_WIDTH, y + 2),
                (project_x(value.median).max(LABEL_WIDTH + 1), y + ROW_HEIGHT - 4),
            ];
            area.draw(&Rectangle::new(corners, select_color(name).filled()))?;
            area.draw(&PathElement::new(
                [(project_x(value.min), y + 12), (project_x(value.max), y + 12)],
                BLACK,
            ))?;
            area.draw(&Text::new(name.as_str(), (4, y + 6), (FONT, 15)))?;
            area.draw(&Text::new(
                format_number(value.median),
                (project_x(value.max) + 6, y + 6),
                (FONT, 15),
            ))?;
        }
        Ok(())
    })
}

/// One line. Each point has its x, and the median and the range of its y.
pub(crate) struct Series {
    pub(crate) name: String,
    pub(crate) points: Vec<(f64, MedianRange)>,
}

/// The horizontal axis of a line chart.
pub(crate) enum Axis {
    /// Starts at 0.
    Linear,
    /// Points with x = 0 are omitted.
    Logarithmic,
    /// Labelled at these positions only, with each point marked. It is logarithmic if they span
    /// more than a factor of 20. A series without a point at one of them gets a cross and a gap.
    Ticks(Vec<(f64, String)>),
}

/// Draws lines through the medians, with bands for the ranges. `None` if `series` has no points.
pub(crate) fn draw_lines(
    title: &str,
    [x_label, y_label]: [&str; 2],
    axis: &Axis,
    series: &[Series],
) -> Option<String> {
    const LEFT: i32 = 72;
    const RIGHT: i32 = WIDTH as i32 - 36;
    const PLOT_HEIGHT: i32 = 240;
    let is_shown =
        |point: &&(f64, MedianRange)| !matches!(axis, Axis::Logarithmic) || point.0 > 0.0;
    let points = || series.iter().flat_map(|each| &each.points).filter(is_shown);
    let mut marked_xs = match axis {
        Axis::Ticks(ticks) => Vec::from_iter(ticks.iter().map(|(x, _)| *x)),
        Axis::Linear | Axis::Logarithmic => Vec::new(),
    };
    marked_xs.sort_by(f64::total_cmp);
    points().next()?;
    let xs =
        MedianRange::from_values(points().map(|(x, _)| *x).chain(marked_xs.clone()).collect())?;
    let y_max = 1.05 * points().map(|(_, y)| y.max).fold(f64::MIN_POSITIVE, f64::max);
    let is_log = match axis {
        Axis::Linear => false,
        Axis::Logarithmic => true,
        Axis::Ticks(_) => xs.min > 0.0 && xs.max > 20.0 * xs.min,
    };
    let list_round_values = |max: f64| RangedCoordf64::from(0.0..max).key_points(7);
    let label = |x: f64| (x, format_number(x));
    let (x_min, ticks) = match axis {
        Axis::Linear => (0.0, list_round_values(xs.max).into_iter().map(label).collect()),
        Axis::Logarithmic => (xs.min, (-3..10).map(|power| label(10f64.powi(power))).collect()),
        Axis::Ticks(ticks) => (xs.min, ticks.clone()),
    };
    // The legend is drawn above the plot, where no line can run through it.
    let top = 18 * series.len().div_ceil(3) as i32 + 10;
    let (bottom, scale) = (top + PLOT_HEIGHT, |x: f64| if is_log { x.ln() } else { x });
    let project_x = |x: f64| match (scale(x) - scale(x_min)) / (scale(xs.max) - scale(x_min)) {
        share if share.is_finite() => LEFT + (share * f64::from(RIGHT - LEFT)) as i32,
        _ => LEFT.midpoint(RIGHT),
    };
    let project_y = |y: f64| bottom - (y / y_max * f64::from(PLOT_HEIGHT)) as i32;
    let text_style = |h_pos| TextStyle::from((FONT, 14)).pos(Pos::new(h_pos, VPos::Center));

    draw_svg(title, bottom as u32 + 84, |area| {
        let grid = RGBColor(221, 221, 221);
        for y in list_round_values(y_max) {
            area.draw(&PathElement::new([(LEFT, project_y(y)), (RIGHT, project_y(y))], grid))?;
            area.draw(&Text::new(
                format_number(y),
                (LEFT - 6, project_y(y)),
                text_style(HPos::Right),
            ))?;
        }
        for (x, name) in ticks.iter().filter(|(x, _)| (x_min..=xs.max).contains(x)) {
            area.draw(&PathElement::new(
                [(project_x(*x), top), (project_x(*x), bottom + 4)],
                grid,
            ))?;
            area.draw(&Text::new(
                name.as_str(),
                (project_x(*x), bottom + 14),
                text_style(HPos::Center),
            ))?;
        }
        area.draw(&PathElement::new([(LEFT, top), (LEFT, bottom), (RIGHT, bottom)], BLACK))?;
        area.draw(&Text::new(
            x_label,
            (LEFT.midpoint(RIGHT), bottom + 34),
            text_style(HPos::Center),
        ))?;
        let rotated = text_style(HPos::Center).transform(FontTransform::Rotate270);
        area.draw(&Text::new(y_label, (8, top.midpoint(bottom)), rotated))?;

        for (Series { name, points }, index) in series.iter().zip(0..) {
            let (color, (x, y)) = (select_color(name), (4 + index % 3 * 165, index / 3 * 18 + 6));
            area.draw(&PathElement::new([(x, y), (x + 14, y)], color.stroke_width(2)))?;
            area.draw(&Text::new(name.as_str(), (x + 18, y), text_style(HPos::Left)))?;
            let gaps =
                Vec::from_iter(marked_xs.iter().filter(|x| points.iter().all(|p| p.0 != **x)));
            for x in &gaps {
                let position = (project_x(**x), top + 8 + 14 * index);
                area.draw(&Cross::new(position, 4, color.stroke_width(2)))?;
                let label_position =
                    (position.0 + if position.0 > LEFT + 60 { -58 } else { 8 }, position.1);
                area.draw(&Text::new("no value", label_position, text_style(HPos::Left)))?;
            }
            for segment in points.chunk_by(|a, b| !gaps.iter().any(|x| (a.0..b.0).contains(*x))) {
                let project = |select: fn(&MedianRange) -> f64| {
                    let shown = segment.iter().filter(is_shown);
                    Vec::from_iter(shown.map(|(x, y)| (project_x(*x), project_y(select(y)))))
                };
                let (lows, medians, highs) =
                    (project(|y| y.min), project(|y| y.median), project(|y| y.max));
                let band = Vec::from_iter(lows.iter().chain(highs.iter().rev()).copied());
                area.draw(&Polygon::new(band, color.mix(0.2).filled()))?;
                if matches!(axis, Axis::Ticks(_)) {
                    for ((low, median), high) in lows.iter().zip(&medians).zip(&highs) {
                        area.draw(&PathElement::new([*low, *high], color))?;
                        area.draw(&Circle::new(*median, 3, color.filled()))?;
                    }
                }
                area.draw(&PathElement::new(medians, color.stroke_width(2)))?;
            }
        }
        Ok(())
    })
}

/// The CDFs of the time to sample and of the load, for each strategy's runs, with their names.
pub(crate) fn draw_distributions(
    title_prefix: &str,
    strategies: &[(&str, &[Report])],
) -> Vec<(&'static str, String)> {
    type GetPercentiles = fn(&Slot) -> Option<&Vec<f64>>;
    let distributions: [(_, _, _, f64, GetPercentiles); 2] = [
        (
            "sampling-cdf",
            "time to sample",
            ["time since the put began, ms", "% of samplers complete"],
            1.0,
            |slot| Some(&slot.samplers.as_ref()?.percentiles_ms),
        ),
        (
            "load-cdf",
            "load of the other nodes",
            ["sent and received during the put, kB", "% of nodes"],
            1e-3,
            |slot| Some(&slot.put.load.as_ref()?.percentiles),
        ),
    ];
    let draw = |(name, title, labels, unit, get_percentiles): (_, _, _, f64, GetPercentiles)| {
        let create_series = |(strategy, runs): &(&str, &[Report])| {
            let runs = Vec::from_iter(runs.iter().filter_map(|run| get_percentiles(&run.first)));
            let points =
                compute_cdf(&runs).into_iter().map(|(x, share)| (unit * x, share)).collect();
            Series { name: (*strategy).into(), points }
        };
        let series = Vec::from_iter(strategies.iter().map(create_series));
        Some((name, draw_lines(&format!("{title_prefix}{title}"), labels, &Axis::Linear, &series)?))
    };
    distributions.into_iter().filter_map(draw).collect()
}

/// For each distinct value in `runs`, which are percentile lists, computes the percentage at or
/// below it.
pub(crate) fn compute_cdf(runs: &[&Vec<f64>]) -> Vec<(f64, MedianRange)> {
    let mut xs = Vec::from_iter(runs.iter().flat_map(|percentiles| percentiles.iter().copied()));
    xs.sort_by(f64::total_cmp);
    xs.dedup();
    let count_percent = |is_below: &dyn Fn(&f64) -> bool| {
        let shares = runs.iter().map(|run| run.partition_point(is_below).saturating_sub(1) as f64);
        MedianRange::from_values(shares.collect())
    };
    // Two points for each value make a step.
    let step = |x: f64| {
        [count_percent(&|y| *y < x), count_percent(&|y| *y <= x)].map(|share| Some((x, share?)))
    };
    xs.into_iter().flat_map(step).flatten().collect()
}

/// Adds `description`, the provenance of the data, to `svg` as a `<desc>` element.
pub(crate) fn add_description(svg: &str, description: &impl ToString) -> String {
    let description = description.to_string();
    svg.replacen('>', &format!("><desc>{}</desc>", html_escape::encode_text(&description)), 1)
}
