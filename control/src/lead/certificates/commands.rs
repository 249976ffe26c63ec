//! Two ways to ask for an order: a user who wants another try, and a handshake that needs a certificate.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::host;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Demand, Issuance, Outcome, RetryDomainsRequest};

use crate::lead::change::refuse;
use crate::lead::{Leader, Order};
use crate::now_ms;
use crate::plan::{Want, asker, parse_hosts, serving_route, want};

/// With this many names waiting, handshakes add no more.
const MAX_BACKLOG: usize = 10_000;

impl Leader {
    /// It ends a back-off, but not the wait that a CA's limits call for. `project` is empty for any.
    pub(crate) async fn retry(
        self: &Arc<Self>,
        order: &Order,
        request: &RetryDomainsRequest,
    ) -> Result<Outcome, Status> {
        let outcome = self.change(order, |transaction| {
            let (state, hosts) = (transaction.state.clone(), parse_hosts(&request.hosts)?);
            for host in &hosts {
                let place = serving_route(&state, host).map(|it| (&*it.project, &*it.environment)).unwrap_or_default();
                let is_visible = order.rights.reaches(place.0, place.1);
                match Some(want(&state, host)).filter(|_| is_visible) {
                    Some(Want::Acme) => {}
                    None | Some(Want::Nothing) => {
                        return refuse(format!("there is no domain {host}: `zctl domains` lists them"));
                    }
                    Some(Want::NotAcme(why) | Want::Impossible(why)) => return refuse(format!("{host}: {why}")),
                    Some(_) => return refuse(format!("{host} does not get its certificate from ACME")),
                }
                if let Some(issuance) = state.issuance(host).cloned().or_else(|| request.renew.then(Issuance::default))
                {
                    let (next_try_ms, forced) =
                        (issuance.barred_ms.min(issuance.next_try_ms), issuance.forced || request.renew);
                    if next_try_ms > transaction.now {
                        transaction.warnings.push(format!("{host} has to wait for the CA's limits first"));
                    }
                    transaction.put(Kind::Issuance(Issuance { host: host.clone(), next_try_ms, forced, ..issuance }));
                }
            }
            transaction.record(
                "certificate.retried",
                hosts.first().filter(|_| hosts.len() == 1).map_or("", |host| host),
                "",
            );
            Ok(hosts.iter().map(|host| Change::new("update", "certificate", host)).collect())
        });
        let outcome = outcome.await?;
        if !order.options.dry_run {
            let (state, mut desk) = (self.state(), self.office.desk.lock());
            outcome.changes.iter().for_each(|change| desk.forgive(&state, &change.name, now_ms()));
            self.office.stirred.notify_one();
        }
        Ok(outcome)
    }

    pub(crate) async fn demand(&self, host: &str) -> Result<(), Status> {
        let host = host::parse_exact(host).map_err(|error| Status::invalid_argument(error.to_string()))?;
        if self.office.desk.lock().backlog() >= MAX_BACKLOG {
            return Err(Status::resource_exhausted(format!("{MAX_BACKLOG} names are waiting already")));
        }
        let mut transaction = self.begin(self.own_cause()).await?;
        asker(&transaction.state, &host).ok_or_else(|| Status::failed_precondition("no route asks for it"))?;
        if transaction.state.demand(&host).is_none() {
            transaction.put(Kind::Demand(Demand { host, made_ms: transaction.now }));
            transaction.commit().await?;
        }
        Ok(())
    }
}
