//! `put`, `get`, `pin` and `unpin`.

use serde_json::json;
use strew::{FileFormat, FileHasher, Key};
use strew_node::{
    Hex, Text,
    rpc::{ClientError, Code, Options, StrewClient},
};

use super::{
    arguments::{Get, Pin, Put, Unpin},
    input::Input,
    output::Output,
    session::Session,
};
use crate::{
    bars,
    status::{Exit, Status, has_code},
};

const CHUNK_SIZE: usize = 1 << 20;

pub(super) async fn put_file(session: &Session, put: Put) -> anyhow::Result<()> {
    let (mut input, client) = (Input::open(&put.file).await?, &session.client);
    let bar = bars::create_transfer_bar("putting", input.get_size());
    let options = Options { pin: !put.no_pin, ..put.storage.build_options(session) };
    let id = client.begin_file(Some(options)).await?;
    let upload = async {
        let (mut hasher, mut offset) = (FileHasher::default(), 0);
        loop {
            let chunk = input.read_chunk(CHUNK_SIZE).await?;
            hasher.update(&chunk);
            retry_call(|| client.append_file(id, offset, Hex(chunk.clone()))).await?;
            offset += chunk.len() as u64;
            bar.set_position(offset);
            if chunk.len() < CHUNK_SIZE {
                break;
            }
        }
        let file = retry_call(|| client.finish_file(id)).await?;
        verify_key(hasher, file.key.0).map(|()| file)
    };
    let file = session.run_transfer(id, upload).await?;
    session.print_result(&file, [file.key.0.to_string()])
}

pub(super) async fn get_file(session: &Session, get: Get) -> anyhow::Result<()> {
    let mut output = Output::open(get.output.as_deref(), session.json).await?;
    let options = Options {
        max_file: get.limit.max_size,
        offset: get.offset,
        length: get.length,
        ..session.build_options()
    };
    let download = session.client.open_file(Text(get.key), Some(options)).await?;
    let bar = bars::create_transfer_bar("getting", Some(download.size));
    let receive = async {
        // Only the node can verify a range, since that takes the keys above it.
        let format = FileFormat::from_version(download.format).unwrap_or_default();
        let (mut hasher, mut offset) =
            (get.offset.or(get.length).is_none().then(|| FileHasher::new(format)), 0);
        while let Hex(chunk) =
            retry_call(|| session.client.read_file(download.id, Some(offset))).await?
            && !chunk.is_empty()
        {
            hasher.iter_mut().for_each(|hasher| hasher.update(&chunk));
            output.write_chunk(&chunk).await?;
            offset += chunk.len() as u64;
            bar.set_position(offset);
        }
        hasher.map_or(Ok(()), |hasher| verify_key(hasher, get.key))
    };
    session.run_transfer(download.id, receive).await?;
    output.finish_writing().await?;
    session.print_result(&json!({ "key": Text(get.key), "size": download.size }), [])
}

/// Repeats an idempotent call once after a transport error. The node closes an idle connection,
/// and can do so while a request is being sent on it.
async fn retry_call<T, F>(call: impl Fn() -> F) -> Result<T, ClientError>
where
    F: Future<Output = Result<T, ClientError>>,
{
    match call().await {
        Err(ClientError::Transport(_)) => call().await,
        result => result,
    }
}

/// Neither the node nor the connection to it is trusted with the content.
fn verify_key(hasher: FileHasher, expected: Key) -> anyhow::Result<()> {
    let build_error =
        || Exit(Status::Failed, format!("the node's bytes do not have the key {expected}"));
    Ok((hasher.finish() == expected).then_some(()).ok_or_else(build_error)?)
}

pub(super) async fn pin_key(session: &Session, pin: Pin) -> anyhow::Result<()> {
    let options =
        Some(Options { max_file: pin.limit.max_size, ..pin.storage.build_options(session) });
    let (key, _bar) = (Text(pin.key), bars::create_spinner("pinning"));
    match session.client.pin_file(key, options).await {
        Err(error) if has_code(&error, Code::NotAFile) => {
            session.client.pin(vec![key], options).await?
        }
        result => result?,
    }
    session.print_result(&json!({ "pinned": key }), [])
}

pub(super) async fn unpin_keys(session: &Session, unpin: Unpin) -> anyhow::Result<()> {
    let mut keys = unpin.keys.concat();
    keys.sort_unstable();
    keys.dedup();
    let unpinned_count = session.client.unpin(keys.iter().copied().map(Text).collect()).await?;
    session.print_result(&json!({ "unpinned": unpinned_count }), [])?;
    match keys.len().saturating_sub(unpinned_count) {
        0 => Ok(()),
        missing_count => {
            let message = format!("{missing_count} of {} keys were not pinned", keys.len());
            Err(Exit(Status::NotFound, message).into())
        }
    }
}
