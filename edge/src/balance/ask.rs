//! Asks an app whether a name may have a certificate.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::App;
use super::health::{probe, request};
use crate::attempt::Terms;

const PATIENCE: Duration = Duration::from_secs(5);

/// A 2xx is yes, and a 3xx or 4xx is no. An error is no answer.
pub(crate) async fn ask(app: &App, path: &str, host: &str) -> Result<bool, String> {
    let asked = async {
        app.resolved().await;
        let peer = app.pick(&[], false, Instant::now()).map_err(|refusal| refusal.wording().details)?;
        let target = format!("{path}{}domain={host}", if path.contains('?') { '&' } else { '?' });
        // Not under the name in question, which the app may never have heard of.
        let mut request = request(&target, "", app.spec.upstreams.first().map_or("localhost", String::as_str));
        if peer.is_gateway {
            request.fields.push("Zarpa-App", &*app.name);
        }
        let _inside = match peer.gate() {
            Some(gate) => Some(async { gate.park()?.await }.await.map_err(|_| "it can't be woken")?),
            None => None,
        };
        probe(&peer, &request, &Terms::default().header(app, &peer)).await
    };
    match timeout(PATIENCE, asked).await.map_err(|_| "it did not answer in time")?? {
        status if status.is_server_error() || status == 429 => Err(format!("it answered {status}")),
        status => Ok(status.is_success()),
    }
}
