//! What is done to heads and bodies.

use std::io::{Read, Write};

use super::{Site, example};
use crate::support::Protocol::H1;
use crate::support::{Head, Origin, Pair, Rig, Side, Unreachable, get, route};

async fn rig(pair: Pair, keys: &str) -> Rig {
    Rig::with(pair, "", &[(Rig::HOST, &format!("app = 'web'\n{keys}"))]).await
}

#[tokio::test]
async fn headers_are_set_added_and_removed_and_hsts_is_for_https() {
    for pair in Pair::all().filter(|pair| pair.client == pair.origin) {
        let mut rig = rig(pair, example("request_headers")).await;
        let (mut client, mut origin) =
            rig.begin(get(Rig::HOST, "/").with("x_tenant", "bank").with("cookie", "a=1")).await;
        assert_eq!(["x-tenant", "x_tenant", "cookie"].map(|name| origin.head.field(name)), [Some("shop"), None, None]);
        origin.respond(Head::status(204).with("server", "x").with("link", "</own>").without_body()).await;
        let head = client.response().await;
        assert_eq!((head.field("server"), head.all("link").len()), (None, 3));
        assert_eq!(head.field("strict-transport-security"), pair.tls.then_some("max-age=63072000; includeSubDomains"));
    }
}

#[tokio::test]
async fn a_browser_gets_the_error_page_and_a_program_the_answer_itself() {
    let (site, gone) = (Site::start("").await, Unreachable::refusing());
    let origin = Origin::start(H1).await.serving(async |side| side.reply(404, "{}").await);
    site.node.write("missing.html", "<p>Not here: $path");
    let apps = format!("{}[apps.gone]\nupstreams = '{}'\n", origin.app("web"), gone.address);
    let routes = ["web", "gone"]
        .map(|app| route(&format!("a.test/{app}"), &format!("app = '{app}'\n{}", example("error_pages"))));
    site.node.apply(&(apps + &routes.concat())).await;
    let client = site.node.client(H1).await;
    for (path, status, page) in [("/web/<script>", 404, "<p>Not here: $path"), ("/gone", 502, "<h1>Back soon</h1>")] {
        let browser = get("a.test", path).with("accept", "text/html,*/*");
        let reply = client.fetch(browser.clone()).await;
        assert_eq!(
            (reply.head.status, &*reply.body, reply.head.field("content-type")),
            (status, page, Some("text/html; charset=utf-8"))
        );
        assert_eq!(client.fetch(Head { method: "HEAD".into(), ..browser }).await.head.status, status);
    }
    assert_eq!(client.fetch(get("a.test", "/web")).await.body, "{}");
}

/// As much as can be had of these bytes.
fn decoded(coding: &str, bytes: &[u8]) -> String {
    let mut text = Vec::new();
    let _ = match coding {
        "zstd" => zstd::Decoder::new(bytes).unwrap().read_to_end(&mut text).map(drop),
        "gzip" => flate2::read::GzDecoder::new(bytes).read_to_end(&mut text).map(drop),
        // It puts out what is short of a full buffer only while it has never filled one.
        _ => brotli::DecompressorWriter::new(&mut text, 1 << 20).write_all(bytes),
    };
    String::from_utf8(text).unwrap()
}

async fn read_until(client: &mut Side, coding: &str, bytes: &mut Vec<u8>, wanted: &str) {
    while decoded(coding, bytes) != wanted {
        let what = format!("more than {} of {} bytes in {coding}", decoded(coding, bytes).len(), wanted.len());
        bytes.extend(crate::support::soon(&what, client.reader.piece()).await.unwrap().unwrap());
    }
}

#[tokio::test]
async fn a_compressed_event_stream_is_flushed_head_first_and_event_by_event() {
    for pair in Pair::brief() {
        let mut rig = rig(pair, example("compress")).await;
        for coding in ["zstd", "br", "gzip"] {
            let (mut client, mut origin) = rig.begin(get(Rig::HOST, "/").with("accept-encoding", coding)).await;
            origin.respond(Head::status(200).with("content-type", "text/event-stream")).await;
            assert_eq!(client.response().await.field("content-encoding"), Some(coding));
            let (mut bytes, mut sent) = (Vec::new(), String::new());
            for event in ["data: 1\n\n".to_owned(), "data: 2\n\n".repeat(30_000), "data: 3\n\n".to_owned()] {
                sent += &event;
                let (written, ()) =
                    tokio::join!(origin.writer.write(event), read_until(&mut client, coding, &mut bytes, &sent));
                written.unwrap();
            }
            origin.writer.finish("").await;
            assert!(client.reader.rest().await.is_ok() && bytes.len() < sent.len() / 20);
        }
    }
}

#[tokio::test]
async fn compression_follows_the_client_and_leaves_some_responses_alone() {
    let mut rig = rig(Pair::plain().next().unwrap(), "compress = true").await;
    let text = || Head::status(200).with("content-type", "application/json; charset=utf-8").with("etag", "\"1\"");
    for (accepted, head, length, wanted) in [
        ("gzip, deflate, br, zstd", text(), 300, Some("zstd")),
        ("GZIP;q=1.0, br;q=0.5", text(), 300, Some("gzip")),
        ("*, zstd;q=0", text(), 300, Some("br")),
        ("gzip;q=0.1, identity", text(), 300, None),
        ("deflate", text(), 300, None),
        ("gzip", text(), 255, None),
        ("gzip", text().with("cache-control", "public, no-transform"), 300, None),
        ("gzip", text().with("content-encoding", "own"), 300, Some("own")),
        ("gzip", Head { status: 206, ..text() }, 300, None),
        ("gzip", Head::status(200).with("content-type", "image/png"), 300, None),
    ] {
        let (mut client, mut origin) = rig.begin(get(Rig::HOST, "/").with("accept-encoding", accepted)).await;
        origin.respond(head.with("content-length", &length)).await;
        origin.writer.finish("x".repeat(length)).await;
        let (head, is_ours) = (client.response().await, wanted.is_some_and(|it| it != "own"));
        assert_eq!(head.field("content-encoding"), wanted, "{accepted}");
        if is_ours {
            assert_eq!(
                ["etag", "vary", "content-length"].map(|name| head.field(name)),
                [Some("W/\"1\""), Some("Accept-Encoding"), None]
            );
            read_until(&mut client, wanted.unwrap(), &mut Vec::new(), &"x".repeat(length)).await;
        }
        assert_eq!(client.reader.rest().await.unwrap().len() == length, !is_ours);
    }
}
