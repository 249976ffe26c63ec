//! Policies: what a route and its app ask of a request, and do to it and to its response.
//!
//! `enforce` holds their order. A request that has none never comes here.

mod address;
mod basic_auth;
mod client_cert;
mod compress;
mod cors;
mod edit;
mod enforce;
mod forward_auth;
mod jwt;
mod maintenance;
mod meter;
mod select;
mod shape;
mod subrequest;

use std::sync::Arc;

use zarpa_proto::key::Key;
use zarpa_proto::policy::Selector;
use zarpa_proto::v1;

use self::address::Addresses;
use self::basic_auth::Users;
use self::client_cert::Issuers;
pub(crate) use self::compress::Coding;
pub(crate) use self::enforce::{Plan, admit_stream, enforce, lets_in};
use self::jwt::Tokens;
pub use self::meter::Meters;
use self::meter::{Meter, Tally};
pub(crate) use self::select::{meets, network};
pub(crate) use self::subrequest::fetch_from;

/// In the form that requests use.
pub(crate) struct Policy {
    pub(crate) spec: v1::Policy,
    deny: Option<Addresses>,
    allow: Option<Addresses>,
    issuers: Option<Issuers>,
    /// Those whom maintenance does not concern.
    exempt: Option<Addresses>,
    meters: Box<[Arc<Meter>]>,
    tally: Arc<Tally>,
    users: Option<Users>,
    tokens: Option<Tokens>,
    /// The apps of `forward_auth` and of `mirror`.
    judge: Option<Key>,
    mirror: Option<Key>,
    hash: Option<Selector>,
    codings: Box<[Coding]>,
}

/// Whose policy it is.
pub(crate) struct Owner<'a> {
    pub(crate) key: Key,
    pub(crate) project: &'a str,
    pub(crate) environment: &'a str,
}

impl Policy {
    /// Its counts carry on from any earlier version that is still in use.
    pub(crate) fn new(spec: &v1::Policy, owner: &Owner<'_>, meters: &Meters) -> Result<Arc<Self>, String> {
        let app = |name: &str| Key::app(owner.project, owner.environment, name);
        Ok(Arc::new(Self {
            deny: Addresses::new(&spec.deny)?,
            allow: Addresses::new(&spec.allow)?,
            issuers: Issuers::new(&spec.client_ca_pem)?,
            exempt: Addresses::new(spec.maintenance.as_ref().map_or(&[], |it| &it.except))?,
            meters: spec.rate_limits.iter().map(|limit| meters.meter(&owner.key, limit)).collect::<Result<_, _>>()?,
            tally: meters.tally(&owner.key),
            users: spec.basic_auth.as_ref().map(Users::new),
            tokens: spec.jwt.as_ref().map(Tokens::new).transpose()?,
            judge: spec.forward_auth.as_ref().map(|it| app(&it.app)),
            mirror: spec.mirror.as_ref().map(|it| app(&it.app)),
            hash: (!spec.hash.is_empty()).then(|| Selector::parse(&spec.hash)).transpose()?,
            codings: spec.compress.iter().filter_map(|name| Coding::named(name)).collect(),
            spec: spec.clone(),
        }))
    }

    pub(crate) fn wants_certificate(&self) -> bool {
        self.issuers.is_some()
    }
}

/// Those of one request: the route's, and then the app's.
#[derive(Clone, Copy)]
struct Policies<'a>([Option<&'a Policy>; 2]);

impl<'a> Policies<'a> {
    /// What each of them says on one matter.
    fn each<T>(self, matter: impl Fn(&'a Policy) -> Option<T>) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten().filter_map(matter)
    }

    /// What the route's says, or else the app's.
    fn first<T>(self, matter: impl Fn(&'a Policy) -> Option<T>) -> Option<T> {
        self.each(matter).next()
    }
}

/// The steps that a request with these would pass, in order.
pub(crate) fn describe(route: Option<&Policy>, app: Option<&Policy>) -> Vec<String> {
    let steps = v1::Policy::default().steps().into_iter().enumerate().flat_map(|(index, (key, _, guards))| {
        let has = |(policy, whose): (Option<&Policy>, _)| policy.filter(|it| it.spec.steps()[index].1).map(|_| whose);
        let mut setters: Vec<&str> = [(route, "route"), (app, "app")].into_iter().filter_map(has).collect();
        match key {
            "response_headers" => setters.reverse(),
            // Those that keep requests out hold together, as do pages for different statuses.
            _ if guards || key == "error_pages" => {}
            _ => setters.truncate(1),
        }
        setters.into_iter().map(move |whose| format!("{key} of the {whose}"))
    });
    steps.collect()
}
