//! `domains check`: takes the way that a CA would, and says where it ends.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::Status;
use zarpa_proto::certificate;
use zarpa_proto::host::{self, HostPattern};
use zarpa_proto::protocol::{CHALLENGE_PATH, CHECK_NAME};
use zarpa_proto::v1::{CheckDomainReply, CheckDomainRequest, Finding, Issuer};

use crate::acme::http::{Fallible, exchange, trusting};
use crate::lead::Leader;
use crate::state::State;

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_ADDRESSES: usize = 16;

fn finding(check: &str, found: Result<String, String>) -> Finding {
    Finding { check: check.to_owned(), ok: found.is_ok(), detail: found.unwrap_or_else(|why| why) }
}

impl Leader {
    pub(crate) async fn check_domain(&self, request: &CheckDomainRequest) -> Result<CheckDomainReply, Status> {
        let invalid = |why: &dyn std::fmt::Display| Status::invalid_argument(why.to_string());
        let host = String::from(HostPattern::parse(&request.host).map_err(|error| invalid(&error))?);
        let port = |given: u32, usual| {
            if given == 0 { Ok(usual) } else { u16::try_from(given).map_err(|error| invalid(&error)) }
        };
        let ports = [port(request.http_port, 80)?, port(request.https_port, 443)?];
        let (tools, state) = (self.tools()?, self.state());
        if host == "*" || host::is_private(&host) || !host::is_certifiable(&host) {
            return Err(invalid(&format!("no public CA certifies {host}, so there is nothing to check")));
        } else if tools.cas.is_empty() {
            return Err(Status::failed_precondition("there is no CA to check for: run `zctl acme set` first"));
        }

        let (mut findings, mut can_prove) = (Vec::new(), false);
        if !host.starts_with('*') {
            let addresses = tools.dns.addresses(&host).await;
            let listed =
                addresses.as_ref().map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
            findings.push(finding("dns", listed.map(|all| format!("it resolves to {all}")).map_err(String::clone)));
            let addresses: Vec<_> = addresses.unwrap_or_default().into_iter().take(MAX_ADDRESSES).collect();
            let by_port = [("http", ports[0]), ("https", ports[1])].map(|(check, port)| {
                let (state, host) = (&state, &host);
                join_all(addresses.iter().map(move |ip| reach(state, host, check, SocketAddr::new(*ip, port))))
            });
            for reached in join_all(by_port).await {
                // A CA may pick any of the addresses.
                can_prove |= !reached.is_empty() && reached.iter().all(|it| it.ok);
                findings.extend(reached);
            }
        }
        let record = tools.record_name(&host).await;
        if record.is_ok() || host.starts_with('*') {
            can_prove |= record.is_ok();
            findings.push(finding(
                "dns-01",
                record.map(|name| format!("its record is written at {name}")).map_err(|it| it.reason),
            ));
        }
        let allowed = tools.allowed_cas(&host).await;
        let ok = can_prove && allowed.is_ok();
        findings.push(finding(
            "caa",
            allowed.map(|_| "no CAA record stands in the way".to_owned()).map_err(|it| it.reason),
        ));
        Ok(CheckDomainReply { host, ok, findings })
    }
}

async fn reach(state: &State, host: &str, check: &str, address: SocketAddr) -> Finding {
    let is_ours = async {
        let stream = TcpStream::connect(address).await?;
        if check == "https" {
            let connector = TlsConnector::from(trusting(certificate::roots(&state.issuer_pem(Issuer::ROOT))?)?);
            return Ok(connector.connect(CHECK_NAME.try_into()?, stream).await.is_ok());
        }
        let answer = exchange(stream, host, &format!("{CHALLENGE_PATH}{CHECK_NAME}"), None).await;
        Fallible::Ok(answer.is_ok_and(|answer| answer.body() == state.cluster().name.as_str()))
    };
    finding(
        check,
        match timeout(PATIENCE, is_ours).await {
            Ok(Ok(true)) => Ok(format!("{address} is this cluster")),
            Ok(Ok(false)) => {
                Err(format!("{address} answers, but not as this cluster: another server, or a CDN, is in the way"))
            }
            Ok(Err(error)) => Err(format!("{address} can't be reached from the leader: {error}")),
            Err(_) => Err(format!("{address} does not answer the leader: a firewall may be in the way")),
        },
    )
}
