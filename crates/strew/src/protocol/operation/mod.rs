//! Operations: sequences of queries and jobs that produce one result.

mod batch;
mod count;
mod find_peers;
mod get;
mod get_handler;
mod interface;
mod provider_handler;
mod providers;
mod put;
mod put_handler;
mod refresh;
mod relay_warm_up;
mod relays;
mod renew;
mod search_limits;
mod subscribe;
mod warm_up;

pub(crate) use batch::{Batch, DerivedKey};
pub(crate) use count::{CountOperation, Holders};
pub(crate) use find_peers::LocateOperation;
pub(crate) use get::GetOperation;
pub(crate) use interface::{Context, Operation, PrepareViewOperation, Step};
pub(crate) use providers::FindProvidersOperation;
pub(crate) use put::PutOperation;
pub(crate) use refresh::{Discovery, RefreshOperation};
pub(crate) use relay_warm_up::RelayWarmUpOperation;
pub(crate) use renew::RenewOperation;
pub(crate) use search_limits::{Quorums, SearchLimits};
pub(crate) use subscribe::{SubscribeOperation, Upstream};
pub(crate) use warm_up::WarmUpOperation;
