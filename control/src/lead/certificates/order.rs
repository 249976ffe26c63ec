//! One order, from wherever it stands to a certificate on every node.
//!
//! The order's URL and key are stored before anything else is done, and every later step is taken
//! from what the CA says of it. So the next leader carries on with the same order.

use std::time::Duration;

use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use tokio::time::{Instant, sleep};
use zarpa_proto::key::Key;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Account, Certificate, Challenge, Held, Hidden, Issuance, Method, Order};

use super::held::hold;
use super::job::{Blame, Cleared, Done, Setback};
use super::rejection::Rejection;
use super::step::open_order;
use super::tools::Tools;
use crate::acme::{Ca, CaError, Edit, Progress, Proof, Session, Validation};
use crate::lead::Leader;
use crate::lead::transaction::Transaction;
use crate::now_ms;
use crate::plan::{Want, serving_route, want};

/// A name that has waited longer for its turn is checked again.
const CLEARED_FOR_MS: u64 = 60_000;
const POLL_EVERY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
/// After this an order gives up its place to others. It is polled again later.
const ORDER_PATIENCE: Duration = Duration::from_secs(600);
const EDGE_PATIENCE: Duration = Duration::from_secs(10);
const DNS_PATIENCE: Duration = Duration::from_secs(300);

enum Failure {
    Setback(Setback),
    Rejection(Rejection),
}

impl<S: Into<Setback>> From<S> for Failure {
    fn from(setback: S) -> Self {
        Self::Setback(setback.into())
    }
}

struct Attempt<'a> {
    leader: &'a Leader,
    tools: &'a Tools,
    ca: &'a Ca,
    host: &'a str,
    cleared: Cleared,
    /// Whether the CA has taken a new order.
    ordered: bool,
}

impl Leader {
    pub(super) async fn obtain(&self, tools: &Tools, host: &str, cleared: &Cleared, directory: &str) -> Done {
        let mut cleared = cleared.clone();
        if now_ms() > cleared.at_ms + CLEARED_FOR_MS {
            match self.preflight(tools, host).await {
                Ok(Some(again)) => cleared = again,
                Ok(None) => return Done::Withdrawn,
                Err(setback) => return Done::Failed { setback, ordered: false },
            }
        }
        let Some(ca) = tools.ca(directory).filter(|_| cleared.directories.iter().any(|it| it == directory)) else {
            return Done::Withdrawn;
        };
        let mut attempt = Attempt { leader: self, tools, ca, host, cleared, ordered: false };
        let setback = match attempt.run().await {
            Ok(()) => return Done::Settled,
            Err(Failure::Setback(setback)) => setback,
            Err(Failure::Rejection(rejection)) => match self.reject(tools, host, Some(ca), rejection).await {
                Ok(()) => return Done::Settled,
                Err(status) => status.into(),
            },
        };
        Done::Failed { setback, ordered: attempt.ordered }
    }
}

impl Attempt<'_> {
    async fn run(&mut self) -> Result<(), Failure> {
        let session = self.leader.session(self.tools, self.ca).await?;
        let order = self.begin(&session).await?;
        let (started, mut pause, mut is_proving) = (Instant::now(), POLL_EVERY.0, false);
        while want(&self.leader.state(), self.host) == Want::Acme {
            match self.ask(session.progress(&order.url)).await? {
                Progress::Unproven(authorization) => match self
                    .ask(session.validation(&authorization, order.method()))
                    .await?
                {
                    Validation::Pending(Some(proof)) if !is_proving => {
                        self.publish(&order, &proof).await?;
                        self.ask(session.validate(&proof)).await?;
                        (is_proving, pause) = (true, POLL_EVERY.0);
                    }
                    Validation::Pending(None) => return Err(self.unproven(&order, "the CA does not offer it", false)),
                    Validation::Invalid(why) => return Err(self.unproven(&order, &why, true)),
                    Validation::Pending(_) | Validation::Valid => {}
                },
                Progress::Proven(url) => {
                    self.ask(session.finalize(&url, &self.signing_request(&order)?)).await?;
                    pause = pause.min(2 * POLL_EVERY.0);
                }
                Progress::Signing => {}
                Progress::Signed(url) => return self.keep(&order, &self.ask(session.download(&url)).await?).await,
                Progress::Failed(authorization, why) => {
                    return Err(match self.ask(session.validation(&authorization, order.method())).await? {
                        Validation::Invalid(why) => self.unproven(&order, &why, true),
                        _ => self.refused(&why.unwrap_or_else(|| "the order has lapsed".to_owned())),
                    });
                }
            }
            if started.elapsed() > ORDER_PATIENCE {
                return Err(Setback::of_ca(self.ca, &CaError::Unavailable("it is slow with an order".into())).into());
            }
            sleep(pause).await;
            pause = POLL_EVERY.1.min(2 * pause);
        }
        Ok(())
    }

    /// The order that this CA has already, or else a new one.
    async fn begin(&mut self, session: &Session<'_>) -> Result<Order, Failure> {
        let (leader, directory) = (self.leader, &self.ca.settings.directory);
        let issuance = match leader.open(&leader.state(), &Key::of(Key::ISSUANCES, self.host))? {
            Some(Kind::Issuance(issuance)) => issuance,
            _ => Issuance::default(),
        };
        match issuance.order {
            Some(order)
                if order.directory == *directory && open_order(&leader.state(), self.host, now_ms()).is_some() =>
            {
                return Ok(*order);
            }
            Some(_) => leader.abandon(self.tools, self.host).await?,
            None => {}
        }
        let methods = &self.cleared.methods;
        let method =
            methods.iter().find(|method| !issuance.failed_methods.contains(&(**method).into())).or(methods.first());
        let order = Order {
            directory: directory.clone(),
            method: method.copied().unwrap_or_default().into(),
            key: Hidden::of(KeyPair::generate().map_err(local)?.serialize_pem()),
            url: self.ask(session.order(self.host)).await?,
            made_ms: now_ms(),
            ..Order::default()
        };
        self.ordered = true;
        let mut transaction = leader.begin(leader.own_cause()).await?;
        if let Some(account) = transaction.state.account(directory).cloned() {
            let full_ms = leader.office.desk.lock().full_ms(&transaction.state, &self.ca.settings);
            transaction.put(Kind::Account(Account { full_ms, ..account }));
        }
        self.note_order(&mut transaction, order.clone());
        transaction.commit().await?;
        Ok(order)
    }

    fn note_order(&self, transaction: &mut Transaction<'_>, order: Order) {
        let issuance = transaction.state.issuance(self.host).cloned().unwrap_or_default();
        transaction.put(Kind::Issuance(Issuance { host: self.host.to_owned(), order: Some(order.into()), ..issuance }));
    }

    /// Returns once the CA would get the answer wherever it asked.
    async fn publish(&self, order: &Order, proof: &Proof) -> Result<(), Failure> {
        let (leader, mut transaction) = (self.leader, self.leader.begin(self.leader.own_cause()).await?);
        if order.method() != Method::Dns {
            transaction.put(Kind::Challenge(Challenge {
                host: self.host.to_owned(),
                key_authorization: proof.key_authorization.clone(),
            }));
            return self.deliver(transaction).await.map_err(Into::into);
        }
        let record_name = if order.record_name.is_empty() { &self.cleared.record_name } else { &order.record_name };
        let (name, value) = (record_name.clone(), proof.digest());
        // Noted first, so that whoever ends the order removes it.
        self.note_order(
            &mut transaction,
            Order { record_name: name.clone(), record_value: value.clone(), ..order.clone() },
        );
        transaction.commit().await?;
        let writer = self.tools.writer.as_ref().filter(|_| !name.is_empty());
        let writer = writer.ok_or_else(|| self.unproven(order, "the cluster can no longer write its record", false))?;
        writer.edit(Edit::Present, &name, &value).await.map_err(|why| self.unproven(order, &why, false))?;
        let (started, mut pause) = (Instant::now(), POLL_EVERY.0);
        while !leader.tools()?.dns.shows(&name, &value).await {
            if started.elapsed() > DNS_PATIENCE {
                return Err(self.unproven(
                    order,
                    &format!("the TXT record at {name} was written, but does not show"),
                    false,
                ));
            }
            sleep(pause).await;
            pause = POLL_EVERY.1.min(2 * pause);
        }
        Ok(())
    }

    /// Commits, and waits for every live edge.
    async fn deliver(&self, transaction: Transaction<'_>) -> Result<(), Setback> {
        let (revision, state) = (transaction.revision(), transaction.state.clone());
        transaction.commit().await?;
        let nodes = self.leader.await_nodes(revision, None, EDGE_PATIENCE).await?;
        let is_edge = |name: &str| state.node(name).is_some_and(|node| node.ingress);
        match nodes.iter().find(|node| node.status == "unconfirmed" && is_edge(&node.name)) {
            Some(node) => Err(Setback::new(Blame::Circumstance, format!("node {} is slow to take changes", node.name))),
            None => Ok(()),
        }
    }

    fn signing_request(&self, order: &Order) -> Result<Vec<u8>, Setback> {
        let mut params = CertificateParams::new([self.host.to_owned()]).map_err(local)?;
        params.distinguished_name = DistinguishedName::new();
        let key = KeyPair::from_pem(Hidden::text(&order.key)).map_err(local)?;
        Ok(params.serialize_request(&key).map_err(local)?.der().to_vec())
    }

    async fn keep(&self, order: &Order, chain_pem: &str) -> Result<(), Failure> {
        let checked = Certificate::new(chain_pem, Hidden::text(&order.key))
            .and_then(|pair| Ok((Leaf::from_pem(&pair.chain_pem)?, pair)));
        let (leaf, pair) = checked.map_err(|error| self.refused(&format!("its answer {error}")))?;
        if let Some(fault) = leaf.wrong_name(self.host).or_else(|| leaf.wrong_dates(now_ms().max(leaf.not_before_ms))) {
            return Err(self.refused(&fault));
        }
        self.leader.remove_record(self.tools, self.host).await;
        let mut transaction = self.leader.begin(self.leader.own_cause()).await?;
        let state = transaction.state.clone();
        let held = Held {
            host: self.host.to_owned(),
            project: serving_route(&state, self.host).map(|route| route.project.clone()).unwrap_or_default(),
            directory: order.directory.clone(),
            method: order.method,
            renewed: state.held(self.host).is_some_and(|held| held.directory == order.directory),
            ..Held::default()
        };
        hold(&mut transaction, held, &pair, &leaf);
        transaction.remove(&Key::of(Key::ISSUANCES, self.host));
        transaction.remove(&Key::of(Key::CHALLENGES, self.host));
        let kind = if state.held(self.host).is_some() { "certificate.renewed" } else { "certificate.issued" };
        transaction.record(kind, self.host, format!("by {}", leaf.issuer));
        // A slow node gets it all the same.
        let delivered = self.deliver(transaction).await;
        let is_stored = self.leader.state().issuance(self.host).is_none();
        if is_stored { Ok(()) } else { Ok(delivered?) }
    }

    /// Sorts the CA's errors into those that are about the name, and those that are about the CA.
    async fn ask<T>(&self, request: impl Future<Output = Result<T, CaError>>) -> Result<T, Failure> {
        let error = match request.await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        let is_limit = error.is("rateLimited");
        let (text, name) = (error.to_string(), self.host.trim_start_matches("*."));
        let until_ms = error.retry_at_ms().or_else(|| text.contains(name).then_some(0));
        match until_ms.filter(|_| is_limit && !text.contains("new orders")) {
            Some(until_ms) => Err(Failure::Rejection(Rejection {
                until_ms,
                ..Rejection::new(Setback::of_ca(self.ca, &error).reason)
            })),
            None if error.is("accountDoesNotExist") => {
                if let Some(account) = self.leader.state().account(&self.ca.settings.directory) {
                    self.leader.store(Kind::Account(Account { url: String::new(), ..account.clone() })).await?;
                }
                Err(Setback::of_ca(self.ca, &error).into())
            }
            None if is_limit || matches!(error, CaError::Unavailable(_)) => Err(Setback::of_ca(self.ca, &error).into()),
            None => Err(self.refused(&error.to_string())),
        }
    }

    fn refused(&self, why: &str) -> Failure {
        Failure::Rejection(Rejection::new(format!("the CA {} did not issue it: {why}", self.ca.name())))
    }

    /// `counts` if the CA holds this against the name.
    fn unproven(&self, order: &Order, why: &str, counts: bool) -> Failure {
        let rejection = Rejection::new(format!("{} failed: {why}", order.method().word()));
        Failure::Rejection(Rejection {
            method: Some(order.method()),
            methods: self.cleared.methods.clone(),
            counts,
            ..rejection
        })
    }
}

#[allow(clippy::needless_pass_by_value)]
fn local(error: rcgen::Error) -> Setback {
    Setback::new(Blame::Circumstance, format!("can't make a key or a signing request: {error}"))
}
