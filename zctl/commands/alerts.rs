//! `zctl alerts`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};
use zarpa_proto::token;
use zarpa_proto::units::{format_duration, parse_duration};
use zarpa_proto::v1::{
    AlertChannel, AlertRule, GetAlertsReply, GetAlertsRequest, Hidden, SetAlertChannelRequest, SetAlertRuleRequest,
    TestAlertChannelRequest,
};

use super::Global;
use super::change::Named;
use crate::input;
use crate::output::{self, some, time};

#[derive(Args)]
#[command(after_help = "\
Without a command, lists what is firing. Channels and rules are those of --project, or else of the whole
cluster. A channel hears of the built-in rules with no more ado.

Examples:
  zctl alerts channels add ops --email ops@example.com --from zarpa@example.com --smtp smtp://mail.lan
  zctl alerts rules add slow --metric p99 --above 500 --for 5m --project shop")]
pub(super) struct Alerts {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// List, add, test and remove the places that notices go to
    Channels {
        #[command(subcommand)]
        command: Option<ChannelCommand>,
    },
    /// List, add and remove rules
    Rules {
        #[command(subcommand)]
        command: Option<RuleCommand>,
    },
}

#[derive(Subcommand)]
enum ChannelCommand {
    /// Add or replace one. For a webhook, this prints the secret that signs its requests
    Add(Box<AddChannel>),
    /// Send it a notice now
    Test { name: String },
    /// Remove one
    Rm(Named),
}

#[derive(Subcommand)]
enum RuleCommand {
    /// Add or replace one
    Add(Box<AddRule>),
    /// Remove one
    Rm(Named),
}

#[derive(Args)]
#[command(group(ArgGroup::new("kind").required(true)), after_help = "A URL may be - for standard input, since it may hold a secret.")]
struct AddChannel {
    #[command(flatten)]
    named: Named,
    /// POST signed JSON here
    #[arg(long, value_name = "URL", group = "kind")]
    webhook: Option<String>,
    /// An incoming webhook of Slack
    #[arg(long, value_name = "URL", group = "kind")]
    slack: Option<String>,
    /// Send e-mail to these
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', group = "kind", requires_all = ["smtp", "from"])]
    email: Vec<String>,
    /// smtp[s]://[USER:PASSWORD@]HOST[:PORT]
    #[arg(long, value_name = "URL", requires = "email")]
    smtp: Option<String>,
    /// The sender
    #[arg(long, value_name = "ADDRESS", requires = "email")]
    from: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true)), group(ArgGroup::new("threshold").requires("metric")))]
struct AddRule {
    #[command(flatten)]
    named: Named,
    /// Fire on each event of this type, such as token.created
    #[arg(long, value_name = "TYPE", group = "what")]
    event: Option<String>,
    /// And stay firing until an event of this type about the same thing
    #[arg(long, value_name = "TYPE", requires = "event")]
    until: Option<String>,
    /// Of each app: requests a second, errors in %, p99 in ms, cpu in cores, memory in MiB. Of each node: disk in %
    #[arg(long, group = "what", requires = "threshold")]
    metric: Option<String>,
    #[arg(long, value_name = "NUMBER", group = "threshold")]
    above: Option<f64>,
    #[arg(long, value_name = "NUMBER", group = "threshold")]
    below: Option<f64>,
    /// Fire only once it has held this long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    hold: Option<Duration>,
    /// Only for this app
    #[arg(long)]
    app: Option<String>,
    /// Tell only these [default: all]
    #[arg(long = "channel", value_name = "NAME", value_delimiter = ',')]
    channels: Vec<String>,
}

impl Alerts {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let project = global.project.clone().unwrap_or_default();
        let show: fn(&Global, &GetAlertsReply) = match self.command {
            Some(Command::Channels { command: Some(command) }) => return command.run(global, project).await,
            Some(Command::Rules { command: Some(command) }) => return command.run(global, project).await,
            Some(Command::Channels { .. }) => show_channels,
            Some(Command::Rules { .. }) => show_rules,
            None => show_firing,
        };
        let request = GetAlertsRequest { project };
        show(global, &global.client()?.read(async |api| api.operations.get_alerts(request.clone()).await).await?);
        Ok(ExitCode::SUCCESS)
    }
}

impl ChannelCommand {
    async fn run(self, global: &Global, project: String) -> Result<ExitCode> {
        let (Named { name, change }, channel) = match self {
            Self::Test { name } => {
                let request = TestAlertChannelRequest { project, name };
                global.client()?.read(async |api| api.operations.test_alert_channel(request.clone()).await).await?;
                if global.json {
                    output::json(&json!({ "delivered": true }));
                } else {
                    output::line("The notice was delivered.");
                }
                return Ok(ExitCode::SUCCESS);
            }
            Self::Rm(named) => (named, AlertChannel::default()),
            Self::Add(add) => {
                let AddChannel { named, webhook, slack, email: to, smtp, from } = *add;
                let secret =
                    webhook.as_ref().map(|_| token::webhook_secret().context("there is no randomness")).transpose()?;
                let given = [("webhook", webhook), ("slack", slack), ("email", smtp)];
                let (kind, url) =
                    given.into_iter().find_map(|(kind, url)| Some((kind.to_owned(), url?))).unwrap_or_default();
                let (url, from) =
                    (Hidden::of(if url == "-" { input::secret("the URL")? } else { url }), from.unwrap_or_default());
                (
                    named,
                    AlertChannel {
                        kind,
                        url,
                        secret: secret.and_then(Hidden::of),
                        from,
                        to,
                        ..AlertChannel::default()
                    },
                )
            }
        };
        let secret = Hidden::text(&channel.secret).to_owned();
        let request = SetAlertChannelRequest {
            channel: Some(AlertChannel { project, name, ..channel }),
            options: change.options(),
        };
        let outcome = change.send(global, async |api| api.operations.set_alert_channel(request.clone()).await).await?;
        if secret.is_empty() || change.dry_run || !outcome.problems.is_empty() {
            return change.report(global, None, &outcome, None).await;
        }
        output::note(format_args!(
            "The channel is set on cluster {}. This secret signs its requests, and is not shown again:",
            outcome.cluster
        ));
        output::secret(&secret, global.json);
        Ok(ExitCode::SUCCESS)
    }
}

impl RuleCommand {
    async fn run(self, global: &Global, project: String) -> Result<ExitCode> {
        let (Named { name, change }, rule) = match self {
            Self::Rm(named) => (named, AlertRule::default()),
            Self::Add(add) => {
                let rule = AlertRule {
                    event: add.event.unwrap_or_default(),
                    until: add.until.unwrap_or_default(),
                    metric: add.metric.unwrap_or_default(),
                    threshold: add.above.or(add.below).unwrap_or_default(),
                    below: add.below.is_some(),
                    hold_ms: add.hold.unwrap_or_default().as_millis() as u64,
                    environment: global.environment.clone().unwrap_or_default(),
                    app: add.app.unwrap_or_default(),
                    channels: add.channels,
                    ..AlertRule::default()
                };
                (add.named, rule)
            }
        };
        let request =
            SetAlertRuleRequest { rule: Some(AlertRule { project, name, ..rule }), options: change.options() };
        change.make(global, None, async |api| api.operations.set_alert_rule(request.clone()).await).await
    }
}

fn show_firing(global: &Global, reply: &GetAlertsReply) {
    if global.json {
        let documents = reply.alerts.iter().map(|it| {
            json!({ "rule": it.rule, "subject": it.subject, "project": some(&it.project), "message": it.message, "since": time(it.since_ms) })
        });
        return output::json(&documents.collect());
    } else if reply.alerts.is_empty() {
        output::line("Nothing is firing.");
    } else {
        let rows = reply
            .alerts
            .iter()
            .map(|it| [it.rule.clone(), it.subject.clone(), time(it.since_ms).unwrap_or_default(), it.message.clone()]);
        output::table(["RULE", "SUBJECT", "SINCE", "MESSAGE"], rows);
    }
    if reply.channels.is_empty() {
        output::note("Nobody is told: `zctl alerts channels add` says where notices go.");
    }
}

fn show_channels(global: &Global, reply: &GetAlertsReply) {
    let channels: Vec<_> = reply.channels.iter().filter_map(|it| Some((it.channel.as_ref()?, &it.fault))).collect();
    let document = |(it, fault): &(&AlertChannel, &String)| json!({ "project": some(&it.project), "name": it.name, "kind": it.kind, "host": it.host, "to": it.to, "fault": some(fault) });
    output::listing(
        global.json,
        &channels,
        document,
        ["PROJECT", "NAME", "KIND", "HOST", "TO", "FAULT"],
        |(it, fault)| {
            [it.project.clone(), it.name.clone(), it.kind.clone(), it.host.clone(), it.to.join(", "), (*fault).clone()]
        },
    );
}

fn show_rules(global: &Global, reply: &GetAlertsReply) {
    let built_in = reply.built_in.iter().map(|name| AlertRule { name: name.clone(), ..AlertRule::default() });
    let when = |it: &AlertRule| {
        let hold = (it.hold_ms > 0).then(|| format_duration(Duration::from_millis(it.hold_ms)));
        let threshold = some(&it.metric)
            .map(|metric| format!("{metric} {} {}", if it.below { "below" } else { "above" }, it.threshold));
        let words = [
            ("until", some(&it.until)),
            ("for", hold.as_deref()),
            ("of", some(&it.app)),
            ("in", some(&it.environment)),
        ];
        let rest: String = words.into_iter().filter_map(|(word, text)| Some(format!(" {word} {}", text?))).collect();
        threshold.as_deref().or(some(&it.event)).unwrap_or("built in").to_owned() + &rest
    };
    let document = |it: &AlertRule| -> Value {
        json!({ "project": some(&it.project), "name": it.name, "when": when(it), "channels": it.channels })
    };
    let row = |it: &AlertRule| {
        [it.project.clone(), it.name.clone(), when(it), some(&it.channels.join(", ")).unwrap_or("all").to_owned()]
    };
    let rules: Vec<_> = built_in.chain(reply.rules.iter().cloned()).collect();
    output::listing(global.json, &rules, document, ["PROJECT", "NAME", "WHEN", "CHANNELS"], row);
}
