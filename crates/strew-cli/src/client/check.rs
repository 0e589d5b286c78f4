//! `check`.

use indicatif::{DecimalBytes, HumanCount};
use strew::wire::clock::from_unix;
use strew_node::{
    Text,
    rpc::{CheckResult, Options, StrewClient},
};

use super::{arguments::Check, session::Session};
use crate::{
    bars,
    status::{Exit, Status},
};

pub(super) async fn check_key(session: &Session, check: Check) -> anyhow::Result<()> {
    let options =
        Some(Options { max_file: check.limit.max_size, ..check.storage.build_options(session) });
    if check.repair {
        let _bar = bars::create_spinner("repairing");
        session.client.repair_file(Text(check.key), options).await?;
    }
    let bar = bars::create_spinner("checking");
    let result = session.client.check_file(Text(check.key), options).await?;
    drop(bar);
    session.print_result(&result, format_lines(&result))?;
    if result.root_copies == 0 || result.margin.is_some_and(|margin| margin < 0) {
        let message = "the closest nodes hold too little to read it; only a pin can restore it";
        return Err(Exit(Status::NotFound, message.into()).into());
    }
    Ok(())
}

fn format_lines(result: &CheckResult) -> impl Iterator<Item = String> {
    let CheckResult { samples, present_samples, copies, root_copies, .. } = *result;
    let file = result.size.zip(result.format);
    let lines = [
        file.map(|(size, format)| format!("file     {} in format {format}", DecimalBytes(size))),
        Some(format!("samples  {} of {} exist", HumanCount(present_samples), HumanCount(samples))),
        Some(format!(
            "copies   {}, of which {root_copies} are of the key itself",
            HumanCount(copies)
        )),
        result.margin.map(|margin| format!("margin   {margin} shards in the weakest stripe")),
        result.until.map(|until| {
            format!("lease    the first ends at {}", humantime::format_rfc3339(from_unix(until)))
        }),
    ];
    lines.into_iter().flatten()
}
