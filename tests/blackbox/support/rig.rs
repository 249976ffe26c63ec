//! A node between a client and an origin, for each pair of protocols.

use super::Protocol::{self, H1, H2, H3};
use super::{Authority, Client, Head, Node, Origin, Side, route};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub(crate) client: Protocol,
    pub(crate) origin: Protocol,
    /// On both sides.
    pub(crate) tls: bool,
}

impl Pair {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let protocols = [(H1, H1), (H1, H2), (H2, H1), (H2, H2)];
        [false, true].into_iter().flat_map(move |tls| protocols.map(|(client, origin)| Self { client, origin, tls }))
    }

    /// Those, and an HTTP/3 client before either kind of origin.
    pub(crate) fn with_http3() -> impl Iterator<Item = Self> {
        Self::all().chain([H1, H2].map(|origin| Self { client: H3, origin, tls: true }))
    }

    /// Those without TLS, and HTTP/3.
    pub(crate) fn brief() -> impl Iterator<Item = Self> {
        Self::with_http3().filter(|pair| !pair.tls || pair.client == H3)
    }

    pub(crate) fn plain() -> impl Iterator<Item = Self> {
        Self::all().filter(|pair| !pair.tls)
    }
}

/// The node has the app `web`, whose upstream is the origin, and a route to it for [`Rig::HOST`].
pub(crate) struct Rig {
    pub(crate) pair: Pair,
    pub(crate) node: Node,
    pub(crate) origin: Origin,
    pub(crate) client: Client,
}

impl Rig {
    pub(crate) const HOST: &str = "shop.example.com";

    pub(crate) async fn new(pair: Pair) -> Self {
        Self::with(pair, "", &[(Self::HOST, "app = 'web'")]).await
    }

    /// With flags for the node, and other routes: each a place and its keys.
    pub(crate) async fn with(pair: Pair, flags: &str, routes: &[(&str, &str)]) -> Self {
        // Shown only if the test fails, where the last one tells for which pair.
        #[allow(clippy::print_stderr)]
        {
            eprintln!("{pair:?}");
        }
        let node = Node::start(flags).await;
        let (origin, mut manifest);
        if pair.tls {
            let authority = Authority::new();
            node.write("origin-ca.pem", authority.pem());
            origin = Origin::secure(pair.origin, &authority.issue("127.0.0.1").concat()).await;
            manifest = format!("[apps.web]\nupstreams = ['https://{}']\ntls.ca = 'origin-ca.pem'\n", origin.address);
        } else {
            origin = Origin::start(pair.origin).await;
            manifest = origin.app("web");
        }
        let tls = if pair.tls { "internal" } else { "off" };
        manifest.extend(routes.iter().map(|(place, keys)| route(place, &format!("{keys}\ntls = '{tls}'"))));
        node.apply(&manifest).await;
        Self { client: connect(&node, pair).await, pair, node, origin }
    }

    pub(crate) async fn reconnect(&mut self) {
        self.client = connect(&self.node, self.pair).await;
    }

    /// Sends a head. Returns the client's side of the exchange, and the origin's.
    pub(crate) async fn begin(&mut self, head: Head) -> (Side, Side) {
        (self.client.send(head).await, self.origin.accept().await)
    }

    /// Completes a bodyless request, and returns its head as the origin got it.
    pub(crate) async fn forwarded(&mut self, head: Head) -> Head {
        let (mut client, origin) = self.begin(head).await;
        let head = origin.head.clone();
        origin.reply(200, "done").await;
        assert_eq!(client.whole_reply().await.body, "done");
        head
    }

    /// Waits until the edge holds no request any more.
    pub(crate) async fn settled(&self) {
        self.node.metric_becomes("zarpa_requests_in_flight", 0).await;
    }
}

impl Node {
    /// It has `apps`, and a route to `web` for [`Rig::HOST`] that suits `pair`. Returns a client of that.
    pub(crate) async fn serve_web(&self, apps: &str, pair: Pair) -> Client {
        let tls = if pair.tls { "internal" } else { "off" };
        self.apply(&format!("{apps}{}", route(Rig::HOST, &format!("app = 'web'\ntls = '{tls}'")))).await;
        connect(self, pair).await
    }
}

async fn connect(node: &Node, pair: Pair) -> Client {
    if pair.tls { node.secure_client(pair.client, Rig::HOST).await } else { node.client(pair.client).await }
}
