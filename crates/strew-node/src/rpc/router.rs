//! Routes an HTTP request to a rejection, the metrics or the JSON-RPC methods.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use http::{HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use jsonrpsee::{
    Methods,
    core::{BoxError, middleware::RpcServiceBuilder},
    server::{
        BatchRequestConfig, HttpBody, HttpRequest, HttpResponse, Server, ServerConfig, StopHandle,
        TowerServiceBuilder, serve,
    },
};
use strew::Node;
use tokio::net::TcpStream;
use tower::{Service, layer::util::Identity, service_fn, util::BoxCloneService};

use super::{
    access::Access,
    api::Api,
    blobs::BlobsServer,
    blocks::BlocksServer,
    dispatch::{Dispatcher, NoContent},
    idle::IdleTimer,
    limits::MAX_BODY_SIZE,
    methods::StrewServer,
    metrics::render_metrics,
};

pub(super) const MAX_CONNECTIONS: u32 = 256;
const MAX_BATCH_SIZE: u32 = 256;

pub(super) struct Router {
    access: Arc<Access>,
    node: Node,
    methods: Methods,
    builder: TowerServiceBuilder<Identity, Identity>,
}

impl Router {
    pub(super) fn new(api: Api, access: Access) -> Self {
        // jsonrpsee applies `max_connections` to requests in flight, which HTTP/2 multiplexes.
        let config = (ServerConfig::builder().http_only().max_connections(MAX_CONNECTIONS))
            .max_request_body_size(MAX_BODY_SIZE)
            .max_response_body_size(MAX_BODY_SIZE)
            .set_batch_request_config(BatchRequestConfig::Limit(MAX_BATCH_SIZE));
        let (node, mut module) = (api.node.clone(), StrewServer::into_rpc(api.clone()));
        module.merge(BlobsServer::into_rpc(api.clone())).expect("method names are unique");
        module.merge(BlocksServer::into_rpc(api)).expect("method names are unique");
        let builder = Server::builder().set_config(config.build()).to_service_builder();
        Self { access: Arc::new(access), node, methods: module.into(), builder }
    }

    /// Builds the service of the connection that `idle_timer` belongs to.
    pub(super) fn build_service(
        &self,
        idle_timer: IdleTimer,
        stop_handle: StopHandle,
    ) -> BoxCloneService<HttpRequest<Incoming>, HttpResponse, BoxError> {
        let middleware = RpcServiceBuilder::new()
            .layer_fn(move |service| Dispatcher { service, idle_timer: idle_timer.clone() });
        let builder = self.builder.clone().set_rpc_middleware(middleware);
        let mut rpc = builder.build(self.methods.clone(), stop_handle);
        let (access, node) = (self.access.clone(), self.node.clone());
        BoxCloneService::new(service_fn(move |request: HttpRequest<Incoming>| match route_request(
            &request, &access, &node,
        ) {
            Some((status, text)) => respond_with_text(request, status, text).boxed(),
            None => rpc.call(request).map_ok(apply_no_content).boxed(),
        }))
    }
}

/// Responds to one request on `stream` with status 429.
pub(super) async fn reject_connection(stream: TcpStream) -> Result<(), BoxError> {
    let respond = |request| {
        let text = format!("the node has {MAX_CONNECTIONS} open RPC connections, its limit\n");
        respond_with_text(request, StatusCode::TOO_MANY_REQUESTS, text).map_ok(|mut response| {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            response
        })
    };
    serve(stream, service_fn(respond)).await
}

/// Returns the status and text of the response, or `None` if `request` is a permitted JSON-RPC call.
fn route_request(
    request: &HttpRequest<Incoming>,
    access: &Access,
    node: &Node,
) -> Option<(StatusCode, String)> {
    let host_header = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host_header.or(request.uri().authority().map(|authority| authority.as_str()));
    match access.check_request(host, request.headers()) {
        Err((status, reason)) => Some((status, format!("{reason}\n"))),
        Ok(()) if request.uri().path() == "/metrics" => {
            Some((StatusCode::OK, render_metrics(node)?))
        }
        Ok(()) => None,
    }
}

async fn respond_with_text(
    request: HttpRequest<Incoming>,
    status: StatusCode,
    text: String,
) -> Result<HttpResponse, BoxError> {
    // Closing a socket with unread data resets the connection, and the client loses the response.
    let mut body = Limited::new(request.into_body(), MAX_BODY_SIZE as usize);
    while let Some(Ok(_)) = body.frame().await {}
    let response = HttpResponse::<()>::builder().status(status);
    Ok(response
        .header(header::CONTENT_TYPE, "text/plain; version=0.0.4")
        .body(HttpBody::from(text))?)
}

fn apply_no_content(response: HttpResponse) -> HttpResponse {
    if response.extensions().get::<NoContent>().is_none() {
        return response;
    }
    let mut response = HttpResponse::new(HttpBody::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}
