//! Setting and removing channels and rules, for the project of the order or for the whole cluster.

use std::sync::Arc;

use lettre::message::Mailbox;
use reqwest::Url;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::name;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AlertChannel, AlertRule, Change, Event, Hidden, Outcome};

use super::channels::checkpoint_of;
use super::signs::METRICS;
use super::{ACTOR, BUILT_IN, FIRED, deliver};
use crate::access::{Trust, spelled};
use crate::lead::change::{Judged, refuse};
use crate::lead::transaction::Transaction;
use crate::lead::{Leader, Order};
use crate::{now_ms, plan};

/// Of channels, and of rules, in one project; and of a channel's recipients.
const MOST: usize = 64;
const MAX_TEXT: usize = 4096;
const EVENTS: &str = "change.committed change.acknowledged node.joined node.updated node.removed node.down node.up \
    leader.elected voters.changed drift.repaired certificate.issued certificate.renewed certificate.failed \
    certificate.delayed certificate.retried certificate.imported rollout.started rollout.canary rollout.switched \
    rollout.finished rollout.failed app.updated app.scaled app.removed instance.moved discovery.changed \
    container.refused list.updated list.failed list.withdrawn settings.changed token.created token.removed \
    join-token.created user.invited user.updated user.removed project.updated project.removed environment.removed \
    secret.changed secret.removed backup.made backup.failed";

fn parse(name: &str) -> Result<String, Status> {
    name::parse(name).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Puts `object` under the name, or removes what is there.
fn store(transaction: &mut Transaction<'_>, (kind, noun): (&str, &str), name: &str, object: Option<Kind>) -> Judged {
    let project = transaction.cause.place.project.clone();
    let key = Key::in_project(kind, &project, name);
    let is_full = transaction.state.under(Key::in_project(kind, &project, "").as_str(), "").count() >= MOST;
    let action = match (transaction.state.get(&key).is_some(), &object) {
        (false, None) => return refuse(format!("there is no {noun} {name} here: `zctl alerts` lists them")),
        (false, Some(_)) if is_full => return refuse(format!("a project, or the cluster, has at most {MOST} {noun}s")),
        (false, Some(_)) => "add",
        (true, Some(_)) => "update",
        (true, None) => "remove",
    };
    match object {
        Some(object) => transaction.put(object),
        None => transaction.remove(&key),
    }
    transaction.record("settings.changed", &format!("{noun} {name}"), action);
    Ok(vec![Change::new(action, noun, name)])
}

/// Returns its URL.
fn check_channel(channel: &AlertChannel) -> Result<Url, &'static str> {
    let (schemes, form) = match channel.kind.as_str() {
        "webhook" | "slack" => (["http", "https"], "the URL must start with https:// or http://"),
        "email" => (["smtp", "smtps"], "give the mail server as smtp[s]://[USER:PASSWORD@]HOST[:PORT]"),
        _ => return Err("a channel is a webhook, slack or email"),
    };
    let (text, addresses) = (Hidden::text(&channel.url), || channel.to.iter().chain([&channel.from]));
    let url =
        Url::parse(text.trim()).ok().filter(|url| schemes.contains(&url.scheme()) && url.has_host()).ok_or(form)?;
    if channel.to.len() > MOST
        || addresses().map(String::as_str).chain([text, Hidden::text(&channel.secret)]).any(|it| it.len() > MAX_TEXT)
    {
        Err("a channel has at most 64 recipients, and no text over 4 KiB")
    } else if channel.kind == "email" && (channel.to.is_empty() || addresses().any(|it| it.parse::<Mailbox>().is_err()))
    {
        Err("e-mail needs a valid address to come from, and at least one to go to")
    } else if channel.kind == "webhook" && deliver::signing_key(Hidden::text(&channel.secret)).is_none() {
        Err("a webhook's secret is whsec_ and then at least 24 bytes in base64")
    } else {
        Ok(url)
    }
}

fn check_rule(rule: &AlertRule) -> Result<(), String> {
    let unknown = |noun, word: &str, known: Vec<&str>| match name::nearest(word, known.iter().copied()) {
        _ if word.is_empty() || known.contains(&word) => Ok(()),
        Some(near) => Err(format!("there is no {noun} {word:?}: did you mean {near}?")),
        None => Err(format!("there is no {noun} {word:?}: use one of {}", known.join(", "))),
    };
    [&rule.event, &rule.until]
        .into_iter()
        .try_for_each(|event| unknown("event", event, EVENTS.split(' ').collect()))?;
    unknown("metric", &rule.metric, METRICS.map(|(metric, _)| metric).into())?;
    let fault = if rule.event.is_empty() == rule.metric.is_empty() || !rule.threshold.is_finite() {
        "a rule has either an event, or a metric and a threshold"
    } else if BUILT_IN.contains(&rule.name.as_str()) {
        "a built-in rule has that name"
    } else if rule.metric == "disk" && !(rule.project.is_empty() && rule.environment.is_empty() && rule.app.is_empty())
    {
        "a disk is a node's, so its rule is for the whole cluster"
    } else if !rule.until.is_empty() && (rule.event.is_empty() || rule.until == rule.event) {
        "--until names the other event that resolves a rule's --event"
    } else if !rule.event.is_empty() && rule.until.is_empty() && rule.hold_ms > 0 {
        "an event holds only until another: pass --until with --for"
    } else {
        return Ok(());
    };
    Err(fault.to_owned())
}

impl Leader {
    pub(crate) async fn set_alert_channel(
        self: &Arc<Self>,
        order: &Order,
        given: AlertChannel,
    ) -> Result<Outcome, Status> {
        let (project, fenced) = (order.cause.place.project.clone(), order.rights.trust() == Trust::Member);
        let mut channel = AlertChannel { project, name: parse(&given.name)?, fenced, ..given };
        let url = (!channel.kind.is_empty())
            .then(|| check_channel(&channel))
            .transpose()
            .map_err(Status::invalid_argument)?;
        self.change(order, |transaction| {
            let (state, name) = (transaction.state.clone(), channel.name.clone());
            let key = Key::in_project(Key::ALERT_CHANNELS, &channel.project, &name);
            let Some(url) = url else {
                if let Some(rule) =
                    state.alert_rules().find(|it| it.project == channel.project && it.channels.contains(&name))
                {
                    return refuse(format!("the channel {name} is still used by the rule {}", rule.name));
                }
                transaction.remove(&Key::checkpoint(&checkpoint_of(&key)));
                return store(transaction, (Key::ALERT_CHANNELS, "channel"), &name, None);
            };
            (channel.host, channel.url) = (url.host_str().unwrap_or_default().to_owned(), Hidden::of(url.as_str()));
            let place = (channel.host.as_str(), deliver::port(&url));
            if let (true, Err(why)) =
                (fenced, plan::admit_host(&state, self.control.grounds(&state), &channel.project, place))
            {
                return refuse(why);
            }
            if state.get(&key).is_none() {
                transaction.set_checkpoint(&checkpoint_of(&key), state.last_event_id());
            }
            store(transaction, (Key::ALERT_CHANNELS, "channel"), &name, Some(Kind::AlertChannel(channel)))
        })
        .await
    }

    pub(crate) async fn set_alert_rule(self: &Arc<Self>, order: &Order, given: AlertRule) -> Result<Outcome, Status> {
        let rule = AlertRule {
            project: order.cause.place.project.clone(),
            name: parse(&given.name)?,
            environment: spelled(&given.environment, "")?,
            app: spelled(&given.app, "")?,
            channels: given.channels.iter().take(MOST + 1).map(|name| parse(name)).collect::<Result<_, _>>()?,
            hold_ms: given.hold_ms.min(MAX_DURATION.as_millis() as u64),
            ..given
        };
        self.change(order, |transaction| {
            let (state, name) = (transaction.state.clone(), rule.name.clone());
            if rule.event.is_empty() && rule.metric.is_empty() {
                return store(transaction, (Key::ALERT_RULES, "rule"), &name, None);
            }
            let exists = |name: &str| state.get(&Key::in_project(Key::ALERT_CHANNELS, &rule.project, name)).is_some();
            if let Err(why) = check_rule(&rule) {
                return refuse(why);
            } else if let Some(channel) = rule.channels.iter().find(|name| !exists(name)) {
                return refuse(format!("there is no channel {channel} here: `zctl alerts` lists them"));
            } else if state.alert_channels().all(|channel| channel.project != rule.project) {
                transaction
                    .warnings
                    .push("there is no channel to tell yet: `zctl alerts channels add` makes one".into());
            }
            let rule = AlertRule { after_event: state.last_event_id(), ..rule };
            store(transaction, (Key::ALERT_RULES, "rule"), &name, Some(Kind::AlertRule(rule)))
        })
        .await
    }

    pub(crate) async fn test_alert_channel(&self, order: &Order, name: &str) -> Result<(), Status> {
        let (name, project) = (parse(name)?, order.cause.place.project.clone());
        let event = Event {
            time_ms: now_ms(),
            r#type: FIRED.to_owned(),
            actor: format!("{ACTOR}{project}/test"),
            correlation_id: order.cause.correlation.clone(),
            subject: name.clone(),
            message: format!("{} is testing this channel", order.cause.actor),
            project,
            ..Event::default()
        };
        let delivered = self.deliver_notice(&Key::in_project(Key::ALERT_CHANNELS, &event.project, &name), &event).await;
        delivered.map_err(|why| Status::failed_precondition(format!("channel {name}: {why}")))
    }

    pub(crate) fn channel_fault(&self, channel: &AlertChannel) -> String {
        let key = Key::in_project(Key::ALERT_CHANNELS, &channel.project, &channel.name);
        self.channel_faults.lock().get(&key).cloned().unwrap_or_default()
    }
}
