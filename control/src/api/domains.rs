//! The service for domains and their certificates.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{self, DomainStatus, Outcome, domains_server};

use super::call::{Call, Reply, keyed_page, ordered, passes};
use crate::Control;
use crate::lead::{Listing, Order, show_acme};
use crate::plan::{Proposal, parse_hosts};

pub(super) struct Service(pub(super) Arc<Control>);

impl Service {
    async fn propose(&self, order: &Order, proposal: Proposal) -> Reply<Outcome> {
        self.0.leading()?.propose(order, proposal).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl domains_server::Domains for Service {
    async fn list_domains(&self, request: Request<v1::ListDomainsRequest>) -> Reply<v1::ListDomainsReply> {
        let call = Call::new(request)?;
        let v1::ListDomainsRequest { hosts, status, project, environment, page_size, page_token } = &call.message;
        if !["pending", "issued", "failed"].iter().any(|known| passes(status, known)) {
            return Err(Status::invalid_argument("a status is pending, issued or failed"));
        }
        let named = (!hosts.is_empty()).then(|| parse_hosts(hosts)).transpose();
        let named = named.map_err(|problems| Status::invalid_argument(&problems[0].message))?;
        let is_wanted = |(_, it): &(Key, DomainStatus)| {
            call.rights.reaches(&it.project, &it.environment)
                && passes(status, &it.status)
                && passes(project, &it.project)
                && passes(environment, &it.environment)
        };
        let list = |listing: &Listing<'_>| {
            let describe = |(key, host): (Key, String)| Some((key, listing.describe(&host)?));
            let Some(mut named) = named else {
                return keyed_page(listing.hosts(page_token).filter_map(describe).filter(is_wanted), *page_size);
            };
            named.sort();
            let rest = named.into_iter().filter(|host| host > page_token).map(|host| (host.as_str().into(), host));
            keyed_page(rest.filter_map(describe).filter(is_wanted), *page_size)
        };
        let (state, leader) = (self.0.state(), self.0.leading().ok());
        let (domains, next_page_token) = crate::blocking(|| Listing::with(&state, leader.as_deref(), list)).await;
        Ok(Response::new(v1::ListDomainsReply { domains, next_page_token }))
    }

    async fn add_domains(&self, request: Request<v1::AddDomainsRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains add", in place);
        self.propose(&order, Proposal::AddDomains(call.message)).await
    }

    async fn move_domains(&self, request: Request<v1::MoveDomainsRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains move", in place);
        self.propose(&order, Proposal::MoveDomains(call.message)).await
    }

    async fn remove_domains(&self, request: Request<v1::RemoveDomainsRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains rm", in place);
        self.propose(&order, Proposal::RemoveDomains(call.message)).await
    }

    async fn retry_domains(&self, request: Request<v1::RetryDomainsRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains retry");
        self.0.leading()?.retry(&order, &call.message).await.map(Response::new)
    }

    async fn check_domain(&self, request: Request<v1::CheckDomainRequest>) -> Reply<v1::CheckDomainReply> {
        let Call { rights, message, .. } = Call::new(request)?;
        if !rights.reaches("", "") && !matches!((message.http_port, message.https_port), (0 | 80, 0 | 443)) {
            return Err(Status::permission_denied("a token for one project checks ports 80 and 443 only"));
        }
        self.0.leading()?.check_domain(&message).await.map(Response::new)
    }

    async fn import_certificates(&self, request: Request<v1::ImportCertificatesRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains import");
        let project = call.rights.project(&call.message.project)?.project;
        self.0.leading()?.import(&order, &call.message.certificates, &project).await.map(Response::new)
    }

    async fn set_cluster_domain(&self, request: Request<v1::SetClusterDomainRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "domains cluster");
        self.propose(&order, Proposal::ClusterDomain(call.message.domain)).await
    }

    async fn get_acme(&self, _: Request<v1::GetAcmeRequest>) -> Reply<v1::GetAcmeReply> {
        Ok(Response::new(show_acme(&self.0.state())))
    }

    async fn set_acme(&self, request: Request<v1::SetAcmeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "acme set");
        self.0.leading()?.set_acme(&order, call.message).await.map(Response::new)
    }
}
