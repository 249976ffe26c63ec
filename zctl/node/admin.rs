//! The `--metrics` port.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;
use zarpa_control::Control;
use zarpa_edge::Edge;

pub(super) async fn serve(listener: TcpListener, edge: Arc<Edge>, control: Arc<Control>) {
    let ready = async move |State(edge): State<Arc<Edge>>| match (control.is_ready(), edge.is_draining()) {
        (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        (_, true) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        (true, false) => (StatusCode::OK, "ok\n"),
    };
    let routes =
        Router::new().route("/metrics", get(metrics)).route("/healthz", get("ok\n")).route("/readyz", get(ready));
    if let Err(error) = axum::serve(listener, routes.with_state(edge)).await {
        tracing::error!("the metrics port has stopped: {error}");
    }
}

async fn metrics(State(edge): State<Arc<Edge>>) -> impl IntoResponse {
    let page = tokio::task::spawn_blocking(move || edge.metrics()).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}
