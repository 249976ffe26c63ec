//! What each policy lets through and what it stops. The policies are the manual's own examples.

mod access;
mod choice;
mod limits;
mod lists;
mod responses;
mod rules;

use crate::support::Protocol::H1;
use crate::support::{Head, Node, Origin, Reply, get, route};

const MANUAL: &str = include_str!("../../../docs/policies.md");

fn examples() -> impl Iterator<Item = &'static str> {
    MANUAL.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap())
}

/// The one that starts with this key.
fn example(key: &str) -> &'static str {
    examples().find(|example| example.starts_with(&format!("{key} ="))).unwrap()
}

/// A node that trusts this test as a proxy, and whose app `web` answers with the request that it has got.
struct Site {
    node: Node,
    origin: Origin,
}

fn echoing(origin: Origin) -> Origin {
    origin.serving(|mut side| async move {
        let Ok(body) = side.reader.rest().await else { return };
        let lines: String =
            side.head.fields.iter().map(|(name, value)| format!("{}: {value}\n", name.to_lowercase())).collect();
        let text = format!("{} {}\n{lines}\n{body}", side.head.method, side.head.target);
        side.reply(200, &text).await;
    })
}

impl Site {
    async fn start(flags: &str) -> Self {
        Self {
            node: Node::start(&format!("--trusted-proxies 127.0.0.1 {flags}")).await,
            origin: echoing(Origin::start(H1).await),
        }
    }

    /// With these keys on the route of `a.test`.
    async fn with(keys: &str) -> Self {
        let site = Self::start("").await;
        site.set(keys).await;
        site
    }

    fn manifest(&self, keys: &str) -> String {
        self.origin.app("web") + &route("a.test", &format!("app = 'web'\n{keys}"))
    }

    async fn set(&self, keys: &str) {
        self.node.apply(&self.manifest(keys)).await;
    }

    async fn fetch(&self, head: Head) -> Reply {
        self.node.client(H1).await.fetch(head).await
    }

    /// The answer to a request with one more header.
    async fn given(&self, name: &str, value: &str) -> Reply {
        self.fetch(get("a.test", "/").with(name, value)).await
    }

    async fn status_from(&self, address: &str) -> u16 {
        self.given("x-forwarded-for", address).await.head.status
    }
}
