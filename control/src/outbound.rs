//! Where the leader may connect to on somebody's behalf.

use std::net::SocketAddr;

use reqwest::{Client, Url};

use crate::{Control, VERSION, plan};

/// The addresses of a host. With a `fenced` project, every one of them must be within its fence.
pub(crate) async fn resolve(
    control: &Control,
    host: &str,
    port: u16,
    fenced: Option<&str>,
) -> Result<Vec<SocketAddr>, String> {
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
    let (addresses, state): (Vec<_>, _) =
        (found.map_err(|error| format!("{host}: {error}"))?.collect(), control.state());
    if let Some(project) = fenced {
        let (fence, grounds) = (state.fence(project), control.grounds(&state));
        addresses.iter().try_for_each(|it| fence.admit(it.ip(), grounds, || plan::is_taken(&state, project, *it)))?;
    }
    Ok(addresses)
}

/// For requests to the host of `url`. Neither a proxy nor a redirect may lead past the addresses that were judged.
pub(crate) fn client(url: &Url, addresses: &[SocketAddr]) -> reqwest::Result<Client> {
    let mut client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    if url.scheme() == "http" {
        client = client.tls_certs_only([]);
    }
    client
        .resolve_to_addrs(url.host_str().unwrap_or_default(), addresses)
        .user_agent(format!("zarpa/{VERSION}"))
        .build()
}

/// The addresses of a URL's host, as `resolve` gives them.
pub(crate) async fn locate(control: &Control, url: &Url, fenced: Option<&str>) -> Result<Vec<SocketAddr>, String> {
    resolve(control, url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default(), fenced).await
}

/// The words of what lies at the bottom of an error.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}
