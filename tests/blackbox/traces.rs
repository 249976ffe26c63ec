//! W3C Trace Context, and spans by OTLP. The collector is scripted, and OpenTelemetry's own library reads what it gets.

use serde_json::Value;

use crate::support::Protocol::H1;
use crate::support::{Origin, Pair, Rig, Unreachable, get, python, run};

const PAIR: Pair = Pair { client: H1, origin: H1, tls: false };
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

async fn passed_on(rig: &mut Rig, parent: &str) -> [Option<String>; 2] {
    let head =
        rig.forwarded(get(Rig::HOST, "/cart?key=secret").with("traceparent", parent).with("tracestate", "a=1")).await;
    ["traceparent", "tracestate"].map(|name| head.field(name).map(str::to_owned))
}

async fn exported(rig: &Rig, collector: &mut Origin) -> Vec<Value> {
    let (mut export, mut body) = (collector.accept().await, Vec::new());
    assert_eq!((&*export.head.target, export.head.field("x-key")), ("/otel/v1/traces", Some("k=1")));
    while let Some(piece) = export.reader.piece().await.unwrap() {
        body.extend(piece);
    }
    export.reply(200, "").await;
    rig.node.write("export", body);
    serde_json::from_value(run(python("otlp_reader.py").arg(rig.node.path("export"))).await.json()).unwrap()
}

#[tokio::test]
async fn a_sampled_request_gets_a_span_between_its_caller_and_its_app() {
    let mut collector = Origin::start(H1).await;
    let flags = format!("--otlp http://{}/otel --otlp-header X-Key=k=1 --trace-sample 1", collector.address);
    let mut rig = Rig::with(PAIR, &flags, &[(Rig::HOST, "app = 'web'")]).await;
    let unsampled = format!("00-{TRACE}-00f067aa0ba902b7-00");
    assert_eq!(passed_on(&mut rig, &unsampled).await, [Some(unsampled), Some("a=1".into())]);

    let [parent, state] = passed_on(&mut rig, &format!("00-{TRACE}-00f067aa0ba902b7-01")).await;
    let [span] = &exported(&rig, &mut collector).await[..] else { panic!("not one span") };
    assert_eq!(
        [parent.unwrap(), state.unwrap()],
        [format!("00-{TRACE}-{}-01", span["id"].as_str().unwrap()), "a=1".into()]
    );
    let facts = ["trace", "parent", "name", "kind", "url.path", "zarpa.app", "service.name"].map(|key| &span[key]);
    assert_eq!(facts, [TRACE, "00f067aa0ba902b7", "GET", "SPAN_KIND_SERVER", "/cart", "web", "zarpa"]);
    assert!(span["http.response.status_code"] == 200 && span["took_ns"].as_u64() > Some(0));

    // One that is not valid is replaced, with its state.
    let [parent, state] = passed_on(&mut rig, &format!("00-{TRACE}-0000000000000000-01")).await;
    let span = exported(&rig, &mut collector).await.remove(0);
    assert!(
        parent.unwrap().contains(span["trace"].as_str().unwrap())
            && span["trace"] != TRACE
            && span["parent"] == ""
            && state.is_none()
    );
}

#[tokio::test]
async fn without_a_collector_the_context_passes_and_one_that_is_down_costs_only_spans() {
    let (sampled, down) = (format!("00-{TRACE}-00f067aa0ba902b7-01"), Unreachable::refusing());
    assert_eq!(passed_on(&mut Rig::new(PAIR).await, &sampled).await, [Some(sampled.clone()), Some("a=1".into())]);

    let mut rig =
        Rig::with(PAIR, &format!("--otlp http://{} --trace-sample 0", down.address), &[(Rig::HOST, "app = 'web'")])
            .await;
    assert_eq!(rig.forwarded(get(Rig::HOST, "/")).await.field("traceparent"), None);
    passed_on(&mut rig, &sampled).await;
    rig.node.metric_becomes("zarpa_spans_dropped_total", 1).await;
    rig.node.logs("spans are being dropped").await;
}
