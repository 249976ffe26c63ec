//! Where a control node keeps the data key: on disk, or only in memory, where it must get it anew at each start.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{GetDataKeyRequest, Role};

use super::recovery;
use crate::Control;

pub(crate) const SEALED: &str = "this node is sealed, and no other has given it the key: run `zctl unseal`";
pub(crate) const WRONG_PASSPHRASE: &str = "that is not the recovery passphrase";
const ASK_EVERY: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) async fn keep_key(control: Arc<Control>) {
    let credentials = &control.credentials;
    if control.node().role() != Role::Control {
        return;
    }
    if control.is_sealed() {
        tracing::warn!(
            "this node is sealed: it serves no TLS until another control node, or `zctl unseal`, gives it the key"
        );
        tokio::select! {
            _ = credentials.unsealed() => {}
            () = ask_peers(&control) => {}
        }
        tracing::info!("this node is unsealed");
    }
    let is_on_disk = !credentials.identity().data_key.is_empty();
    if is_on_disk == control.config.key_on_disk {
        return;
    }
    if is_on_disk {
        let Some(core) = &control.core else { return };
        if core.applied.state().recovery().is_none() {
            tracing::warn!("the data key stays on disk until there is a way to unseal: run `zctl secrets passphrase`");
        }
        let _ = core.applied.latest.subscribe().wait_for(|state| state.recovery().is_some()).await;
    }
    match credentials.store_key(!is_on_disk) {
        Ok(()) if is_on_disk => tracing::info!("the data key is no longer on disk"),
        Ok(()) => {}
        Err(error) => tracing::error!("{error}"),
    }
}

async fn ask_peers(control: &Control) {
    loop {
        let asked = control.other_controls().into_iter().map(async |node| {
            let mut client = MembersClient::new(control.peers.channel(&node));
            let reply = timeout(PATIENCE, client.get_data_key(GetDataKeyRequest {})).await.ok()?.ok()?;
            control.credentials.take_key(&reply.into_inner().key);
            Some(())
        });
        join_all(asked).await;
        sleep(ASK_EVERY).await;
    }
}

/// Returns whether it was sealed.
pub(crate) async fn unseal(control: &Control, passphrase: &str) -> Result<bool, Status> {
    let worker = || Status::failed_precondition("this node does not hold the cluster's state: ask a control node");
    let state = control.core.as_ref().ok_or_else(worker)?.applied.state();
    let none =
        || Status::failed_precondition("the cluster has no recovery passphrase: `zctl secrets passphrase` sets one");
    let wrapped = state.recovery().ok_or_else(none)?;
    let seal = crate::blocking(|| recovery::unwrap(wrapped, passphrase)).await;
    let (seal, was_sealed) = (seal.ok_or_else(|| Status::invalid_argument(WRONG_PASSPHRASE))?, control.is_sealed());
    control.credentials.take_key(&seal.data_key());
    Ok(was_sealed)
}
