//! Where the leader may connect to on somebody's behalf.

use std::net::SocketAddr;

use crate::{Control, plan};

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
