//! `[[ports]]`, TLS that is passed through, and the PROXY protocol.

mod passthrough;
mod proxy_protocol;
mod rules;
mod tcp;
mod udp;

fn app(name: &str, protocol: &str, upstreams: &[&dyn ToString], keys: &str) -> String {
    let upstreams: Vec<_> = upstreams.iter().map(|it| it.to_string()).collect();
    format!("[apps.{name}]\nprotocol = '{protocol}'\nupstreams = {upstreams:?}\n{keys}\n")
}
