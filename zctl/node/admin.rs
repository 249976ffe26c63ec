//! The `--metrics` port.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;
use zarpa_control::Control;

use super::local::Local;

pub(super) async fn serve(listener: TcpListener, local: Local, control: Arc<Control>) {
    let ready = async move |State(Local { edge, .. })| match (control.is_ready(), edge.is_draining()) {
        (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        (_, true) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        (true, false) => (StatusCode::OK, "ok\n"),
    };
    let routes =
        Router::new().route("/metrics", get(metrics)).route("/healthz", get("ok\n")).route("/readyz", get(ready));
    if let Err(error) = axum::serve(listener, routes.with_state(local)).await {
        tracing::error!("the metrics port has stopped: {error}");
    }
}

async fn metrics(State(Local { edge, agent, mesh, .. }): State<Local>) -> impl IntoResponse {
    let render = move || edge.metrics() + &agent.metrics() + &mesh.map(|it| it.mesh.metrics()).unwrap_or_default();
    let page = tokio::task::spawn_blocking(render).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}
