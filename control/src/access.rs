//! Who a caller is, and how far that reaches.

use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::name::{DEFAULT_ENVIRONMENT, DEFAULT_PROJECT};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Caller, Node, Role, Token};
use zarpa_proto::{check, units};

use crate::state::State;

const NODE: &str = "node:";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Viewer,
    Developer,
    Admin,
    Owner,
}

/// How far a change may reach past its project.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trust {
    Member,
    /// Whoever has a node's socket, or its engine, reaches what that machine does anyway.
    #[default]
    Node,
    Admin,
}

/// A caller in one call.
#[derive(Clone)]
pub(crate) struct Rights {
    pub(crate) caller: Caller,
    /// What the method takes, in each project that it works in.
    pub(crate) needs: Rank,
}

/// A project and one of its environments. An empty name stands for all.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) project: String,
    pub(crate) environment: String,
}

impl Place {
    pub(crate) fn new(project: &str, environment: &str) -> Self {
        Self { project: project.to_owned(), environment: environment.to_owned() }
    }
}

impl Rank {
    pub(crate) fn of(role: &str) -> Option<Self> {
        [Self::Viewer, Self::Developer, Self::Admin, Self::Owner].into_iter().find(|rank| rank.word() == role)
    }

    pub(crate) fn parse(role: &str) -> Result<Self, Status> {
        Self::of(&role.trim().to_ascii_lowercase())
            .ok_or_else(|| Status::invalid_argument("a role is viewer, developer, admin or owner"))
    }

    pub(crate) fn word(self) -> &'static str {
        ["viewer", "developer", "admin", "owner"][self as usize]
    }
}

impl Rights {
    /// In the empty project, that in the cluster. An admin of the cluster owns every project.
    pub(crate) fn rank_in(&self, project: &str) -> Option<Rank> {
        let Caller { role, project: only, projects, .. } = &self.caller;
        let own = match Rank::of(role) {
            Some(Rank::Admin) if only.is_empty() => Some(Rank::Owner),
            rank => rank.filter(|_| only.is_empty() || only == project),
        };
        own.max(projects.get(project).and_then(|role| Rank::of(role)))
    }

    /// The projects that it is confined to, unless it reaches all.
    pub(crate) fn projects(&self) -> Option<Vec<&str>> {
        let named = self.caller.projects.keys().chain([&self.caller.project]).map(String::as_str);
        (!self.reaches("", "")).then(|| named.filter(|project| self.rank_in(project) >= Some(self.needs)).collect())
    }

    pub(crate) fn trust(&self) -> Trust {
        match self.rank_in("") {
            Some(Rank::Owner) => Trust::Admin,
            _ if self.caller.name.starts_with(NODE) => Trust::Node,
            _ => Trust::Member,
        }
    }

    pub(crate) fn reaches(&self, project: &str, environment: &str) -> bool {
        self.rank_in(project) >= Some(self.needs) && ["", environment].contains(&self.caller.environment.as_str())
    }

    /// For names in their stored spelling.
    pub(crate) fn enter(&self, project: &str, environment: &str) -> Result<Place, Status> {
        let Caller { name, project: only, environment: own, .. } = &self.caller;
        let refusal = match self.rank_in(project) {
            _ if self.reaches(project, environment) => return Ok(Place::new(project, environment)),
            None if !only.is_empty() => format!("{name} is confined to project {only}: pass --project {only}"),
            None if project.is_empty() => format!("{name} may not do this for the whole cluster: pass --project"),
            None => {
                format!("{name} is no member of project {project}: `zctl projects` lists what to pass as --project")
            }
            Some(rank) if rank < self.needs => {
                format!(
                    "{name} is {} there and may not do this, which takes the role {}",
                    rank.word(),
                    self.needs.word()
                )
            }
            Some(_) => format!("{name} is confined to the environment {own}: pass --environment {own}"),
        };
        Err(Status::permission_denied(refusal))
    }

    /// One environment, as a request spells it.
    pub(crate) fn place(&self, project: &str, environment: &str) -> Result<Place, Status> {
        self.enter(&spelled(project, DEFAULT_PROJECT)?, &spelled(environment, DEFAULT_ENVIRONMENT)?)
    }

    /// All of one project.
    pub(crate) fn project(&self, project: &str) -> Result<Place, Status> {
        self.enter(&spelled(project, DEFAULT_PROJECT)?, "")
    }

    /// All of one project, or without one the whole cluster.
    pub(crate) fn scope(&self, project: &str) -> Result<Place, Status> {
        self.enter(&spelled(project, "")?, "")
    }

    /// Nobody gives or takes more than they have.
    pub(crate) fn outranks(&self, project: &str, rank: Rank) -> Result<(), Status> {
        let refusal = || format!("{} may not give or take the role {}", self.caller.name, rank.word());
        (self.rank_in(project) >= Some(rank)).then_some(()).ok_or_else(|| Status::permission_denied(refusal()))
    }
}

/// The stored spelling of a name.
pub(crate) fn spelled(name: &str, default: &str) -> Result<String, Status> {
    if name.trim().is_empty() {
        return Ok(default.to_owned());
    }
    check::name_or(name, default).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// The live token in the value of an `Authorization` header.
pub(crate) fn find_token<'a>(state: &'a State, authorization: &[u8]) -> Option<&'a Token> {
    let (scheme, secret) = str::from_utf8(authorization).ok()?.split_once(' ')?;
    let Kind::Token(token) = state.get(&Key::of(Key::TOKENS, &hex(&sha256(secret.trim().as_bytes()))))? else {
        return None;
    };
    (scheme.eq_ignore_ascii_case("bearer") && !(1..units::now_ms()).contains(&token.expires_ms)).then_some(token)
}

/// A login has the roles that its user has now.
pub(crate) fn bearer(state: &State, token: &Token) -> Option<Caller> {
    if token.user.is_empty() {
        let Token { name, role, project, environment, domains_only, .. } = token.clone();
        return Some(Caller {
            name: format!("token:{name}"),
            role,
            project,
            environment,
            domains_only,
            ..Caller::default()
        });
    }
    let user = state.user(&token.user)?;
    let capped = |role: &str| Some(Rank::of(role)?.min(Rank::of(&token.role).unwrap_or(Rank::Owner)).word().to_owned());
    Some(Caller {
        name: format!("user:{}", user.name),
        role: capped("admin").filter(|_| user.admin).unwrap_or_default(),
        projects: user.projects.iter().filter_map(|(project, role)| Some((project.clone(), capped(role)?))).collect(),
        ..Caller::default()
    })
}

/// Whoever has a node's socket has that node's files, and gets no more than those would give: a
/// worker must not be able to make itself a control node, nor one without keys to steer traffic.
pub(crate) fn console(node: &Node) -> Caller {
    let rank = match node.role() {
        Role::Control => Rank::Admin,
        Role::Worker if node.ingress => Rank::Developer,
        Role::Worker => Rank::Viewer,
    };
    Caller { name: format!("{NODE}{}", node.name), role: rank.word().to_owned(), ..Caller::default() }
}
