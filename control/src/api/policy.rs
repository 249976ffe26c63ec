//! Who may call each method, where it runs, and its REST form. A method that is not here is denied.

use tonic::Status;
use zarpa_proto::v1::Caller;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Viewer,
    Developer,
    Admin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    Nothing,
    /// The certificate of any node, or of a control node.
    Member,
    Control,
    /// A user of this rank. The method confines one who has a project to that project.
    InProject(Rank),
    /// A user of this rank who is not confined to a project.
    InCluster(Rank),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Here,
    /// Here, once this node serves every acknowledged write; without a leader, from what it has.
    CaughtUp,
    Leader,
    /// At the leader; without one, from what this node has.
    LeaderIfAny,
}

pub(super) struct Method {
    /// Without the slash in front.
    pub(super) name: &'static str,
    pub(super) needs: Needs,
    pub(super) place: Place,
    /// Such as `GET /v1/routes`; empty if it is gRPC only.
    pub(super) rest: &'static str,
}

const fn method(name: &'static str, needs: Needs, place: Place, rest: &'static str) -> Method {
    Method { name, needs, place, rest }
}

pub(super) const METHODS: &[Method] = {
    use Needs::{Control, InCluster, InProject, Member, Nothing};
    use Place::{CaughtUp, Here, Leader, LeaderIfAny};
    use Rank::{Admin, Developer, Viewer};
    &[
        method("zarpa.v1.Control/Status", InProject(Viewer), Here, "GET /v1/status"),
        method("zarpa.v1.Control/GetCa", InProject(Viewer), Here, "GET /v1/ca"),
        method("zarpa.v1.Control/WhoAmI", InProject(Viewer), Here, "GET /v1/whoami"),
        method("zarpa.v1.Control/Apply", InProject(Developer), Leader, "POST /v1/apply"),
        method("zarpa.v1.Control/Export", InProject(Viewer), CaughtUp, "GET /v1/export"),
        method("zarpa.v1.Control/ListRoutes", InProject(Viewer), CaughtUp, "GET /v1/routes"),
        method("zarpa.v1.Control/AddRoute", InProject(Developer), Leader, "POST /v1/routes"),
        method("zarpa.v1.Control/RemoveRoute", InProject(Developer), Leader, "DELETE /v1/routes"),
        method("zarpa.v1.Control/ExplainRoute", InProject(Viewer), CaughtUp, "GET /v1/routes/explain"),
        method("zarpa.v1.Control/ListHistory", InCluster(Viewer), LeaderIfAny, "GET /v1/history"),
        method("zarpa.v1.Control/Revert", InCluster(Developer), Leader, "POST /v1/revert"),
        method("zarpa.v1.Control/ListEvents", InCluster(Viewer), LeaderIfAny, "GET /v1/events"),
        method("zarpa.v1.Control/ListNodes", InCluster(Viewer), LeaderIfAny, "GET /v1/nodes"),
        method("zarpa.v1.Control/CreateJoinToken", InCluster(Admin), Leader, "POST /v1/nodes/token"),
        method("zarpa.v1.Control/UpdateNode", InCluster(Developer), Leader, "PATCH /v1/nodes"),
        method("zarpa.v1.Control/RemoveNode", InCluster(Admin), Leader, "DELETE /v1/nodes"),
        method("zarpa.v1.Control/ListTokens", InCluster(Admin), LeaderIfAny, "GET /v1/tokens"),
        method("zarpa.v1.Control/CreateToken", InCluster(Admin), Leader, "POST /v1/tokens"),
        method("zarpa.v1.Control/RemoveToken", InCluster(Admin), Leader, "DELETE /v1/tokens"),
        method("zarpa.v1.Members/Join", Nothing, Leader, ""),
        method("zarpa.v1.Members/Renew", Member, Here, ""),
        method("zarpa.v1.Members/Attach", Member, Here, ""),
        method("zarpa.v1.Members/Head", Member, Here, ""),
        method("zarpa.v1.Members/Probe", Control, Here, ""),
        method("zarpa.v1.Raft/Append", Control, Here, ""),
        method("zarpa.v1.Raft/Vote", Control, Here, ""),
        method("zarpa.v1.Raft/PreVote", Control, Here, ""),
        method("zarpa.v1.Raft/Snapshot", Control, Here, ""),
        method("zarpa.v1.Raft/Transfer", Control, Here, ""),
        method("grpc.health.v1.Health/Check", Nothing, Here, ""),
        method("grpc.health.v1.Health/Watch", Nothing, Here, ""),
        method("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", InProject(Viewer), Here, ""),
        method("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", InProject(Viewer), Here, ""),
    ]
};

pub(super) fn find(name: &str) -> Option<&'static Method> {
    METHODS.iter().find(|method| method.name == name)
}

/// The first method in the `.proto` files that `table` lacks.
pub(super) fn unlisted(table: &[Method]) -> Option<String> {
    let services = super::rest::DESCRIPTORS.services();
    let mut names = services.flat_map(|service| {
        service.methods().map(|it| format!("{}/{}", service.full_name(), it.name())).collect::<Vec<_>>()
    });
    names.find(|name| table.iter().all(|method| method.name != name))
}

impl Rank {
    pub(crate) fn of(role: &str) -> Option<Self> {
        match role {
            "viewer" => Some(Self::Viewer),
            "developer" => Some(Self::Developer),
            "admin" | "owner" => Some(Self::Admin),
            _ => None,
        }
    }
}

impl Needs {
    pub(super) fn admit(self, caller: &Caller) -> Result<(), Status> {
        let rank = Rank::of(&caller.role);
        match self {
            Self::InProject(needed) if rank >= Some(needed) => Ok(()),
            Self::InCluster(needed) if rank >= Some(needed) && caller.project.is_empty() => Ok(()),
            _ => {
                let scope = if caller.project.is_empty() {
                    "the cluster".to_owned()
                } else {
                    format!("project {}", caller.project)
                };
                let Caller { name, role, .. } = caller;
                Err(Status::permission_denied(format!(
                    "{name} is {role} of {scope} and may not do this: use a control node, or a token that may"
                )))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_method_has_a_policy_and_a_missing_one_is_noticed() {
        assert_eq!(unlisted(METHODS), None);
        assert_eq!(unlisted(&METHODS[1..]).as_deref(), Some("zarpa.v1.Control/Status"));
    }
}
