//! The JSON-RPC middleware of a connection. It executes notifications, which jsonrpsee discards, and
//! suspends the connection's idle timer during a call.

use jsonrpsee::{
    core::middleware::{Batch, BatchEntry, Notification, RpcServiceT},
    server::{BatchResponseBuilder, MethodResponse, middleware::rpc::RpcService},
    types::{Id, Request},
};

use super::{idle::IdleTimer, limits::MAX_BODY_SIZE};

/// Marks the HTTP response to a request that contains only notifications.
#[derive(Clone)]
pub(super) struct NoContent;

#[derive(Clone)]
pub(super) struct Dispatcher {
    pub(super) service: RpcService,
    pub(super) idle_timer: IdleTimer,
}

impl RpcServiceT for Dispatcher {
    type BatchResponse = MethodResponse;
    type MethodResponse = MethodResponse;
    type NotificationResponse = MethodResponse;

    fn call<'a>(&self, request: Request<'a>) -> impl Future<Output = MethodResponse> + Send + 'a {
        let (guard, response) = (self.idle_timer.begin_call(), self.service.call(request));
        async move {
            let _guard = guard;
            response.await
        }
    }

    fn notification<'a>(
        &self,
        notification: Notification<'a>,
    ) -> impl Future<Output = MethodResponse> + Send + 'a {
        let Notification { jsonrpc, method, params, extensions } = notification;
        let request = Request { jsonrpc, id: Id::Null, method, params, extensions };
        let response = self.call(request);
        async move {
            if let Some(code) = response.await.as_error_code() {
                tracing::debug!(code, "a JSON-RPC notification failed");
            }
            let mut response = MethodResponse::notification();
            response.extensions_mut().insert(NoContent);
            response
        }
    }

    fn batch<'a>(&self, batch: Batch<'a>) -> impl Future<Output = MethodResponse> + Send + 'a {
        let dispatcher = self.clone();
        async move {
            let mut responses = BatchResponseBuilder::new_with_limit(MAX_BODY_SIZE as usize);
            let mut empty_response = None;
            for entry in batch {
                let response = match entry {
                    Ok(BatchEntry::Call(request)) => dispatcher.call(request).await,
                    Ok(BatchEntry::Notification(notification)) => {
                        empty_response = Some(dispatcher.notification(notification).await);
                        continue;
                    }
                    Err(invalid) => {
                        let (error, id) = invalid.into_parts();
                        MethodResponse::error(id, error)
                    }
                };
                if let Err(size_error) = responses.append(response) {
                    return size_error;
                }
            }
            (empty_response.filter(|_| responses.is_empty()))
                .unwrap_or_else(|| MethodResponse::from_batch(responses.finish()))
        }
    }
}
