//! Takes a certificate into the cluster's keeping, whether a CA has issued it or an admin imports it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::Status;
use zarpa_proto::certificate::{self, hex, sha256};
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Certificate, Chain, Change, Held, Hidden, KeyPair, Outcome, Problem};

use crate::lead::transaction::Transaction;
use crate::lead::{Leader, Order};
use crate::now_ms;
use crate::plan::serving_route;

/// `held` says whose it is and where it is from. `pair` has been checked.
pub(super) fn hold(transaction: &mut Transaction<'_>, held: Held, pair: &Certificate, leaf: &Leaf) {
    let mut certificates = certificate::chain(&pair.chain_pem).unwrap_or_default().into_iter().map(|der| der.to_vec());
    let (first, certificates) = (certificates.next().unwrap_or_default(), certificates.collect::<Vec<_>>());
    let id = hex(&sha256(&certificates.concat())[..16]);
    let key = Key::of(Key::CHAINS, &id);
    if transaction.state.get(&key).is_none() && transaction.subjects.insert(key) {
        transaction.put(Kind::Chain(Chain { id: id.clone(), certificates }));
    }
    transaction.put(Kind::Held(Held {
        leaf: first,
        chain: id,
        key: Hidden::of(&pair.key_pem),
        issuer: leaf.issuer.clone(),
        not_before_ms: leaf.not_before_ms,
        not_after_ms: leaf.not_after_ms,
        obtained_ms: transaction.now,
        ..held
    }));
}

fn check(pair: &KeyPair) -> Result<(Certificate, Leaf), String> {
    let pair = Certificate::new(&pair.chain, Hidden::text(&pair.key)).map_err(|error| format!("the PEM {error}"))?;
    let leaf = Leaf::from_pem(&pair.chain_pem).map_err(|error| format!("the PEM {error}"))?;
    leaf.wrong_dates(now_ms()).map_or(Ok((pair, leaf)), Err)
}

impl Leader {
    /// Each name in each certificate gets it, unless it has one that lasts as long.
    pub(crate) async fn import(
        self: &Arc<Self>,
        order: &Order,
        pairs: &[KeyPair],
        project: &str,
    ) -> Result<Outcome, Status> {
        let checked: Vec<_> = crate::blocking(|| pairs.iter().map(check).collect()).await;
        self.change(order, |transaction| {
            let faults = checked
                .iter()
                .enumerate()
                .filter_map(|(index, it)| Some(Problem::new(format!("certificates[{index}]"), it.as_ref().err()?)));
            let (problems, state) = (faults.collect::<Vec<_>>(), transaction.state.clone());
            if !problems.is_empty() {
                return Err(problems);
            }
            let mut sorted: Vec<_> = checked.iter().flatten().collect();
            sorted.sort_by_key(|(_, leaf)| leaf.not_after_ms);
            let mut latest: BTreeMap<_, _> =
                sorted.into_iter().flat_map(|it| it.1.names.iter().map(move |name| (name, it))).collect();
            latest.retain(|name, (_, leaf)| {
                *name != "*"
                    && host::ip_address(name).is_none()
                    && state.held(name).is_none_or(|held| held.not_after_ms < leaf.not_after_ms)
            });
            for (name, (pair, leaf)) in &latest {
                let project = serving_route(&state, name).map_or(project, |route| &route.project).to_owned();
                hold(transaction, Held { host: (*name).clone(), project, ..Held::default() }, pair, leaf);
            }
            if !latest.is_empty() {
                transaction.record("certificate.imported", "", format!("for {} names", latest.len()));
            }
            Ok(latest.keys().map(|name| Change::new("add", "certificate", name)).collect())
        })
        .await
    }
}
