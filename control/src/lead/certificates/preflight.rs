//! Before an order: would it have a chance? Asking the DNS costs nothing, and a failed validation does.

use zarpa_proto::key::Key;
use zarpa_proto::v1::Method;

use super::job::{Blame, Cleared, Setback};
use super::rejection::Rejection;
use super::tools::Tools;
use crate::lead::Leader;
use crate::now_ms;
use crate::plan::asker;

impl Leader {
    /// `None` if it has failed in a way that is now in the state.
    pub(super) async fn preflight(&self, tools: &Tools, host: &str) -> Result<Option<Cleared>, Setback> {
        let state = self.state();
        if state.demand(host).is_some() && asker(&state, host).is_some() && !self.is_still_allowed(host).await? {
            return Ok(None);
        }
        let found = async {
            let (mut methods, record_name) = tools.methods(host).await?;
            let listeners = &self.control.config.listeners;
            let last = state.held(host).map(zarpa_proto::v1::Held::method);
            methods.sort_by_key(|method| {
                (Some(*method) != last, *method == Method::TlsAlpn && !listeners.contains_key("https"))
            });
            Ok(Cleared { at_ms: now_ms(), methods, record_name, directories: tools.allowed_cas(host).await? })
        };
        match found.await {
            // The hosts under a wildcard wait for it until the state says that it has failed.
            Err(Setback { reason, blame: Blame::Setup | Blame::Circumstance }) if host.starts_with('*') => {
                self.reject(tools, host, None, Rejection::new(reason)).await?;
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    /// The app is asked before each order. A no ends the demand.
    async fn is_still_allowed(&self, host: &str) -> Result<bool, Setback> {
        let answer =
            async { self.control.local.ask(host)?.await.ok() }.await.unwrap_or_else(|| Err("it is not served".into()));
        let why_not = |why| Setback::new(Blame::Circumstance, format!("the app can't be asked about this name: {why}"));
        if answer.map_err(why_not)? {
            return Ok(true);
        }
        let mut transaction = self.begin(self.own_cause()).await?;
        transaction.remove(&Key::of(Key::DEMANDS, host));
        transaction.commit().await?;
        Ok(false)
    }
}

impl Tools {
    /// The name of the TXT record for DNS-01, or why there can be none.
    pub(super) async fn record_name(&self, host: &str) -> Result<String, Setback> {
        let writer = self.writer.as_ref().filter(|writer| writer.has_zones() || host.starts_with('*'));
        let writer =
            writer.ok_or_else(|| Setback::new(Blame::Setup, "DNS-01 is not set up: see `zctl acme set --help`"))?;
        let name = self.dns.challenge_name(host).await.map_err(|why| Setback::new(Blame::Circumstance, why))?;
        if writer.has_zones() && writer.zone_of(&name).is_none() {
            let advice = "make it a CNAME to a name in one, or add its zone with `zctl acme set --dns-zone`";
            return Err(Setback::new(
                Blame::Setup,
                format!("{name} is in no zone that the cluster may change: {advice}"),
            ));
        }
        Ok(name)
    }

    async fn methods(&self, host: &str) -> Result<(Vec<Method>, String), Setback> {
        if host.starts_with('*') {
            return Ok((vec![Method::Dns], self.record_name(host).await?));
        }
        match tokio::join!(self.record_name(host), self.dns.addresses(host)) {
            (Ok(name), Ok(_)) => Ok((vec![Method::Dns, Method::TlsAlpn, Method::Http], name)),
            (Ok(name), Err(_)) => Ok((vec![Method::Dns], name)),
            (Err(_), Ok(_)) => Ok((vec![Method::TlsAlpn, Method::Http], String::new())),
            (Err(_), Err(why)) => Err(Setback::new(Blame::Circumstance, why)),
        }
    }

    /// The directories of the CAs that CAA allows, of which there is at least one.
    pub(super) async fn allowed_cas(&self, host: &str) -> Result<Vec<String>, Setback> {
        let Some(caa) = self.dns.caa(host).await else {
            return Ok(self.cas.iter().map(|ca| ca.settings.directory.clone()).collect());
        };
        let (mut allowed, mut trouble) = (Vec::new(), None);
        for ca in &self.cas {
            match ca.is_among(&caa.issuers).await {
                Ok(is_allowed) => allowed.extend(is_allowed.then(|| ca.settings.directory.clone())),
                Err(error) => trouble = Some(Setback::of_ca(ca, &error)),
            }
        }
        if !allowed.is_empty() {
            return Ok(allowed);
        }
        let who = if caa.issuers.is_empty() { "no CA".to_owned() } else { format!("only {}", caa.issuers.join(", ")) };
        let advice = "add one for the CA, or give the CA's name in them with `zctl acme set --caa-name`";
        Err(trouble.unwrap_or_else(|| {
            Setback::new(Blame::Setup, format!("the CAA records of {} allow {who}: {advice}", caa.at))
        }))
    }
}
