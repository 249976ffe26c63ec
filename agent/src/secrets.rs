//! The values of an instance's secrets. They are fetched once, and kept only in memory.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;
use zarpa_proto::v1::Workload;

use crate::assignments::Assignment;
use crate::runtime::Failure;
use crate::{Shared, Wanted};

const PATIENCE: Duration = Duration::from_secs(10);

/// By instance, and then by variable.
#[derive(Default)]
pub(crate) struct Secrets(Mutex<HashMap<u64, BTreeMap<String, String>>>);

impl Secrets {
    pub(crate) fn forget(&self, instance: u64) {
        self.0.lock().remove(&instance);
    }
}

/// The workload with all of its secrets among its variables, or else no workload at all.
pub(crate) async fn fill_in(shared: &Shared, job: &Assignment) -> Result<Workload, Failure> {
    const PUBLIC: &str = "the app can't be started";
    let (mut workload, id) = (job.workload(), job.instance.id);
    if workload.secrets.is_empty() {
        return Ok(workload);
    }
    if !shared.secrets.0.lock().contains_key(&id) {
        let (given, answer) = oneshot::channel();
        let _ = shared.wants.send((job.credentials(), Wanted::Secrets(given)));
        let answer = timeout(PATIENCE, answer).await.ok().and_then(Result::ok);
        let values = answer.unwrap_or_else(|| Err("the leader did not answer".to_owned()));
        let values = values.map_err(|why| Failure::new(PUBLIC, format!("its secrets can't be had: {why}")))?;
        if let Some((_, secret)) = workload.secrets.iter().find(|(variable, _)| !values.contains_key(*variable)) {
            return Err(Failure::hopeless(PUBLIC, format!("the secret {secret} is not set")));
        }
        shared.secrets.0.lock().insert(id, values);
    }
    let values = shared.secrets.0.lock().get(&id).cloned();
    workload.env.extend(values.ok_or_else(|| Failure::new(PUBLIC, "it has gone"))?);
    Ok(workload)
}
