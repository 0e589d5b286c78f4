//! The HTTP client.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use jsonrpsee::{
    core::{ClientError, http_helpers::HttpError},
    http_client::{
        HttpBackend, HttpClient, HttpClientBuilder, HttpRequest, HttpResponse, RpcLogger,
        RpcService, transport,
    },
};
use tower::{Service, ServiceBuilder};

use super::limits::MAX_BODY_SIZE;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A longer response body is not included in the error.
const MAX_REASON_SIZE: usize = 1024;

/// A client for the [methods](super::StrewClient) of a node.
pub type Client = HttpClient<RpcLogger<RpcService<ClientBackend>>>;

/// Builds a client for the node at `url`. Calls have no timeout.
pub fn connect(url: &str, token: Option<&str>) -> Result<Client, ClientError> {
    let mut headers = HeaderMap::new();
    if let Some(token) = token {
        let value = format!("Bearer {token}").parse();
        let value = value.map_err(|_| ClientError::Custom("invalid token".into()))?;
        headers.insert(AUTHORIZATION, value);
    }
    HttpClientBuilder::new()
        .set_headers(headers)
        .max_request_size(MAX_BODY_SIZE)
        .max_response_size(MAX_BODY_SIZE)
        .request_timeout(Duration::from_secs(u32::MAX.into()))
        .connect_timeout(CONNECT_TIMEOUT)
        .set_http_middleware(ServiceBuilder::new().layer_fn(ClientBackend))
        .build(url)
}

#[derive(Debug, thiserror::Error)]
#[error("{status}: {reason}")]
struct Rejection {
    status: StatusCode,
    reason: String,
}

/// The transport of a [`Client`]. Its error for an HTTP error status includes the response body.
#[derive(Clone, Debug)]
pub struct ClientBackend(HttpBackend);

impl Service<HttpRequest> for ClientBackend {
    type Response = HttpResponse<Incoming>;
    type Error = transport::Error;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: HttpRequest) -> Self::Future {
        let response = self.0.call(request);
        Box::pin(async {
            let response = response.await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let body = Limited::new(response.into_body(), MAX_REASON_SIZE).collect().await;
            let body = body.map(|body| body.to_bytes()).unwrap_or_default();
            let reason = String::from_utf8_lossy(&body).trim().into();
            Err(HttpError::Stream(Box::new(Rejection { status, reason })).into())
        })
    }
}
