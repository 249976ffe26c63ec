//! Three nodes get certificates from Pebble, and take domains over REST while a manifest is applied.

use std::collections::HashSet;
use std::fmt::Write;
use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::holding::{client, visit};
use crate::pebble::{Pebble, Settings};
use crate::support::{Node, start_three, wait_for};
use crate::{apply, row};

const ISSUED: usize = 1000;
const ADDED: usize = 20_000;
const CALLS_AT_ONCE: &str = "16";

pub(crate) fn run() -> Result<()> {
    let (nodes, pebble) = (start_three()?, Pebble::start("127.0.77.200", Settings::default()));
    pebble.point_all_at("127.0.77.3");
    apply(&nodes[0], "respond = 'hello'")?;
    nodes[0].zctl(&format!("acme set {} --orders {ISSUED}/1d", pebble.flags()))?;

    let (hosts, started) = ((0..ISSUED).map(|n| format!("shop-{n}.example")).collect::<Vec<_>>(), Instant::now());
    nodes[1].zctl(&format!("domains add {} --like shop.test --wait --timeout 20m", hosts.join(" ")))?;
    let (took, tls) = (started.elapsed().as_secs_f64(), client(&pebble.root)?);
    for node in &nodes {
        hosts.iter().try_for_each(|host| visit(node, &tls, host))?;
    }
    row(
        "1,000 domains issued by Pebble",
        &format!("{took:.0} s, in {} orders; each verified on all three nodes", pebble.orders()),
    )?;
    add_over_rest(&nodes)
}

/// ACME stays on, so each of these is checked and joins the queue.
fn add_over_rest(nodes: &[Node]) -> Result<()> {
    let path = |name| nodes[0].directory.path().join(name);
    let token = nodes[0].zctl("tokens add saas --project default")?;
    let token = token["token"].as_str().context("a token")?;
    fs::write(path("ca.pem"), nodes[0].zctl("ca")?["pem"].as_str().context("a CA")?)?;
    let mut calls = String::new();
    for n in 0..ADDED {
        let body = json!({ "hosts": [format!("customer-{n}.example")], "like": "shop.test" }).to_string();
        writeln!(calls, "next\nurl = https://{}/v1/domains\ndata = {body:?}", nodes[n % 3].address(17443))?;
        writeln!(calls, "oauth2-bearer = {token}\ncacert = {}\nnoproxy = *", path("ca.pem").display())?;
        writeln!(calls, "output = /dev/null\nwrite-out = \"%{{http_code}}\\n\"")?;
    }
    fs::write(path("calls"), calls.trim_start_matches("next\n"))?;

    let (started, mut applies) = (Instant::now(), Vec::<Duration>::new());
    let mut curl = Command::new("curl");
    curl.args(["--no-progress-meter", "--parallel", "--parallel-max", CALLS_AT_ONCE, "--config"]).arg(path("calls"));
    let mut curl = curl.stdout(File::create(path("answers"))?).spawn()?;
    while curl.try_wait()?.is_none() {
        let begun = Instant::now();
        apply(&nodes[applies.len() % 3], &format!("respond = '{}'", applies.len()))?;
        applies.push(begun.elapsed());
    }
    let took = started.elapsed().as_secs_f64();
    let accepted = fs::read_to_string(path("answers"))?.lines().filter(|status| *status == "200").count();
    ensure!(accepted == ADDED, "only {accepted} of {ADDED} calls succeeded");

    let listed = nodes[0].zctl("domains")?;
    let listed: HashSet<_> = listed.as_array().context("a list")?.iter().filter_map(|it| it["host"].as_str()).collect();
    let lost = (0..ADDED).filter(|n| !listed.contains(&*format!("customer-{n}.example"))).count();
    ensure!(lost == 0, "{lost} domains were lost");
    for node in nodes {
        wait_for("every node to serve them all", || {
            node.zctl("status").is_ok_and(|it| it["routes"] == 1 + ISSUED + ADDED)
        })?;
    }
    applies.sort();
    let (count, median) = (applies.len(), applies[applies.len() / 2].as_millis());
    row(
        "20,000 domains added over REST, one a call",
        &format!("{took:.0} s, and {lost} lost to {count} applies meanwhile, of median {median} ms"),
    )
}
