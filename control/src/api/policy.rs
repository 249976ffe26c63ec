//! Who may call each method, where it runs, and its REST form. A method that is not here is denied.

use tonic::Status;
use zarpa_proto::v1::Caller;

use crate::access::{Rank, Rights};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    Nothing,
    /// The certificate of any node, or of a control node.
    Member,
    Control,
    /// Any valid token.
    Anyone,
    /// A user of this rank somewhere. The method confines the call to where that is.
    InProject(Rank),
    /// Likewise, and a token for domains alone will do.
    Domains(Rank),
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
    use Needs::{Anyone, Control, Domains, InCluster, InProject, Member, Nothing};
    use Place::{CaughtUp, Here, Leader, LeaderIfAny};
    use Rank::{Admin, Developer, Owner, Viewer};
    &[
        method("zarpa.v1.Control/Status", Anyone, Here, "GET /v1/status"),
        method("zarpa.v1.Control/GetCa", Anyone, Here, "GET /v1/ca"),
        method("zarpa.v1.Control/WhoAmI", Anyone, Here, "GET /v1/whoami"),
        method("zarpa.v1.Control/Apply", InProject(Developer), Leader, "POST /v1/apply"),
        method("zarpa.v1.Control/Export", InProject(Viewer), CaughtUp, "GET /v1/export"),
        method("zarpa.v1.Control/ListRoutes", InProject(Viewer), CaughtUp, "GET /v1/routes"),
        method("zarpa.v1.Control/AddRoute", InProject(Developer), Leader, "POST /v1/routes"),
        method("zarpa.v1.Control/RemoveRoute", InProject(Developer), Leader, "DELETE /v1/routes"),
        method("zarpa.v1.Control/ExplainRoute", InProject(Viewer), CaughtUp, "GET /v1/routes/explain"),
        method("zarpa.v1.Control/ListPorts", InProject(Viewer), CaughtUp, "GET /v1/ports"),
        method("zarpa.v1.Control/ListHistory", InProject(Viewer), LeaderIfAny, "GET /v1/history"),
        method("zarpa.v1.Control/Revert", InProject(Developer), Leader, "POST /v1/revert"),
        method("zarpa.v1.Control/ListEvents", InProject(Viewer), LeaderIfAny, "GET /v1/events"),
        method("zarpa.v1.Control/ListNodes", InCluster(Viewer), LeaderIfAny, "GET /v1/nodes"),
        method("zarpa.v1.Control/CreateJoinToken", InCluster(Admin), Leader, "POST /v1/nodes/token"),
        method("zarpa.v1.Control/UpdateNode", InCluster(Developer), Leader, "PATCH /v1/nodes"),
        method("zarpa.v1.Control/RemoveNode", InCluster(Admin), Leader, "DELETE /v1/nodes"),
        method("zarpa.v1.Control/ListTokens", InProject(Admin), LeaderIfAny, "GET /v1/tokens"),
        method("zarpa.v1.Control/CreateToken", InProject(Admin), Leader, "POST /v1/tokens"),
        method("zarpa.v1.Control/RemoveToken", InProject(Admin), Leader, "DELETE /v1/tokens"),
        method("zarpa.v1.Domains/ListDomains", Domains(Viewer), LeaderIfAny, "GET /v1/domains"),
        method("zarpa.v1.Domains/AddDomains", Domains(Developer), Leader, "POST /v1/domains"),
        method("zarpa.v1.Domains/RemoveDomains", Domains(Developer), Leader, "DELETE /v1/domains"),
        method("zarpa.v1.Domains/MoveDomains", Domains(Developer), Leader, "POST /v1/domains/move"),
        method("zarpa.v1.Domains/RetryDomains", Domains(Developer), Leader, "POST /v1/domains/retry"),
        method("zarpa.v1.Domains/CheckDomain", Domains(Developer), Leader, "GET /v1/domains/check"),
        method("zarpa.v1.Domains/ImportCertificates", InCluster(Admin), Leader, "POST /v1/domains/import"),
        method("zarpa.v1.Domains/SetClusterDomain", InCluster(Admin), Leader, "POST /v1/domains/cluster"),
        method("zarpa.v1.Domains/GetAcme", InCluster(Viewer), LeaderIfAny, "GET /v1/acme"),
        method("zarpa.v1.Domains/SetAcme", InCluster(Admin), Leader, "PATCH /v1/acme"),
        method("zarpa.v1.Apps/ListApps", InProject(Viewer), LeaderIfAny, "GET /v1/apps"),
        method("zarpa.v1.Apps/RemoveApp", InProject(Developer), Leader, "DELETE /v1/apps"),
        method("zarpa.v1.Apps/ListReleases", InProject(Viewer), LeaderIfAny, "GET /v1/apps/releases"),
        method("zarpa.v1.Apps/Deploy", InProject(Developer), Leader, "POST /v1/apps/deploy"),
        method("zarpa.v1.Apps/Rollback", InProject(Developer), Leader, "POST /v1/apps/rollback"),
        method("zarpa.v1.Apps/Scale", InProject(Developer), Leader, "POST /v1/apps/scale"),
        method("zarpa.v1.Apps/NudgeApp", InProject(Developer), LeaderIfAny, "POST /v1/apps/nudge"),
        method("zarpa.v1.Apps/ReadLogs", InProject(Viewer), LeaderIfAny, "POST /v1/apps/logs"),
        method("zarpa.v1.Apps/ListJobs", InProject(Viewer), LeaderIfAny, "GET /v1/jobs"),
        method("zarpa.v1.Apps/RunJob", InProject(Developer), Leader, "POST /v1/jobs"),
        method("zarpa.v1.Apps/CancelJob", InProject(Developer), Leader, "POST /v1/jobs/cancel"),
        method("zarpa.v1.Apps/ListRegistries", InProject(Viewer), LeaderIfAny, "GET /v1/registries"),
        method("zarpa.v1.Apps/SetRegistry", InProject(Developer), Leader, "POST /v1/registries"),
        method("zarpa.v1.Volumes/ListVolumes", InProject(Viewer), Leader, "GET /v1/volumes"),
        method("zarpa.v1.Volumes/AddVolume", InProject(Developer), Leader, "POST /v1/volumes"),
        method("zarpa.v1.Volumes/RemoveVolume", InProject(Admin), Leader, "DELETE /v1/volumes"),
        method("zarpa.v1.Volumes/MoveVolume", InProject(Developer), Leader, "POST /v1/volumes/move"),
        method("zarpa.v1.Volumes/ListFiles", InProject(Developer), Leader, "GET /v1/volumes/files"),
        method("zarpa.v1.Volumes/CreateSnapshot", InProject(Developer), Leader, "POST /v1/volumes/snapshots"),
        method("zarpa.v1.Volumes/ListSnapshots", InProject(Viewer), Leader, "GET /v1/volumes/snapshots"),
        method("zarpa.v1.Volumes/RestoreSnapshot", InProject(Developer), Leader, "POST /v1/volumes/restore"),
        method("zarpa.v1.Github/ListRepositories", InProject(Viewer), LeaderIfAny, "GET /v1/github"),
        method("zarpa.v1.Github/SetRepository", InProject(Admin), Leader, "POST /v1/github"),
        method("zarpa.v1.Github/RemoveRepository", InProject(Admin), Leader, "DELETE /v1/github"),
        method("zarpa.v1.Github/ApprovePull", InProject(Admin), Leader, "POST /v1/github/approve"),
        method("zarpa.v1.Github/Deliver", Nothing, Leader, ""),
        method("zarpa.v1.Mesh/GetMesh", InCluster(Viewer), Here, "GET /v1/mesh"),
        method("zarpa.v1.Mesh/PingMesh", InCluster(Viewer), Here, "GET /v1/mesh/ping"),
        method("zarpa.v1.Mesh/SetMeshRange", InCluster(Admin), Leader, "POST /v1/mesh/range"),
        method("zarpa.v1.People/Login", Nothing, Leader, "POST /v1/login"),
        method("zarpa.v1.People/Logout", Anyone, Leader, "POST /v1/logout"),
        method("zarpa.v1.People/ListUsers", InProject(Viewer), LeaderIfAny, "GET /v1/users"),
        method("zarpa.v1.People/InviteUser", InProject(Admin), Leader, "POST /v1/users"),
        method("zarpa.v1.People/SetRole", InProject(Admin), Leader, "PATCH /v1/users"),
        method("zarpa.v1.People/RemoveUser", InCluster(Admin), Leader, "DELETE /v1/users"),
        method("zarpa.v1.People/ListProjects", InProject(Viewer), LeaderIfAny, "GET /v1/projects"),
        method("zarpa.v1.People/SetProject", InCluster(Admin), Leader, "POST /v1/projects"),
        method("zarpa.v1.People/RemoveProject", InProject(Owner), Leader, "DELETE /v1/projects"),
        method("zarpa.v1.People/RemoveEnvironment", InProject(Admin), Leader, "DELETE /v1/environments"),
        method("zarpa.v1.People/ListAudit", InProject(Admin), LeaderIfAny, "GET /v1/audit"),
        method("zarpa.v1.People/SetArchive", InCluster(Admin), Leader, "POST /v1/audit/archive"),
        method("zarpa.v1.Secrets/ListSecrets", InProject(Viewer), LeaderIfAny, "GET /v1/secrets"),
        method("zarpa.v1.Secrets/SetSecrets", InProject(Developer), Leader, "POST /v1/secrets"),
        method("zarpa.v1.Secrets/RevealSecret", InProject(Admin), Leader, "POST /v1/secrets/reveal"),
        method("zarpa.v1.Secrets/RemoveSecret", InProject(Developer), Leader, "DELETE /v1/secrets"),
        method("zarpa.v1.Secrets/SetPassphrase", InCluster(Admin), Leader, "POST /v1/secrets/passphrase"),
        method("zarpa.v1.Secrets/Unseal", InCluster(Admin), Here, "POST /v1/unseal"),
        method("zarpa.v1.Inside/Exec", InProject(Developer), Leader, ""),
        method("zarpa.v1.Inside/Forward", InProject(Developer), Leader, ""),
        method("zarpa.v1.Inside/Install", InCluster(Admin), Leader, ""),
        method("zarpa.v1.Inside/Transfer", InProject(Developer), Leader, ""),
        method("zarpa.v1.Inside/Top", InProject(Developer), LeaderIfAny, "GET /v1/apps/top"),
        method("zarpa.v1.Operations/GetStats", InProject(Viewer), LeaderIfAny, "GET /v1/stats"),
        method("zarpa.v1.Operations/Examine", InCluster(Viewer), LeaderIfAny, "GET /v1/doctor"),
        method("zarpa.v1.Operations/GetBinary", InCluster(Admin), Leader, "GET /v1/nodes/binary"),
        method("zarpa.v1.Operations/GetAlerts", InProject(Viewer), LeaderIfAny, "GET /v1/alerts"),
        method("zarpa.v1.Operations/SetAlertChannel", InProject(Admin), Leader, "POST /v1/alerts/channels"),
        method("zarpa.v1.Operations/SetAlertRule", InProject(Admin), Leader, "POST /v1/alerts/rules"),
        method("zarpa.v1.Operations/TestAlertChannel", InProject(Admin), Leader, "POST /v1/alerts/test"),
        method("zarpa.v1.Operations/GetBackupPlan", InCluster(Admin), LeaderIfAny, "GET /v1/backups/plan"),
        method("zarpa.v1.Operations/SetBackupPlan", InCluster(Admin), Leader, "POST /v1/backups/plan"),
        method("zarpa.v1.Operations/CreateBackup", InCluster(Admin), Leader, "POST /v1/backups"),
        method("zarpa.v1.Operations/ListBackups", InCluster(Admin), Leader, "GET /v1/backups"),
        method("zarpa.v1.Operations/VerifyBackup", InCluster(Admin), Leader, "GET /v1/backups/verify"),
        method("zarpa.v1.Operations/AcceptRestore", InCluster(Admin), Leader, "POST /v1/restore/accept"),
        method("zarpa.v1.Members/PullSecrets", Member, Here, ""),
        method("zarpa.v1.Members/GetDataKey", Control, Here, ""),
        method("zarpa.v1.Members/Tunnel", Member, Here, ""),
        method("zarpa.v1.Members/Call", Member, Here, ""),
        method("zarpa.v1.Members/Spend", Member, Here, ""),
        method("zarpa.v1.Members/Tell", Member, Here, ""),
        method("zarpa.v1.Members/PullLogin", Member, Here, ""),
        method("zarpa.v1.Members/PullImage", Member, Here, ""),
        method("zarpa.v1.Members/Demand", Member, Here, ""),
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
        method("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Anyone, Here, ""),
        method("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Anyone, Here, ""),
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

impl Method {
    /// Whether the audit log is to show it if it is turned down.
    pub(super) fn is_deed(&self) -> bool {
        self.place == Place::Leader && !self.rest.starts_with("GET")
    }

    /// Whether it is a stream that lasts, and goes at the pace of a user or an app.
    pub(super) fn is_visit(&self) -> bool {
        self.name.starts_with("zarpa.v1.Inside/") && self.rest.is_empty()
    }
}

impl Needs {
    pub(super) fn is_for_users(self) -> bool {
        !matches!(self, Self::Nothing | Self::Member | Self::Control)
    }

    pub(super) fn admit(self, caller: Caller) -> Result<Rights, Status> {
        let needs = if let Self::InProject(rank) | Self::Domains(rank) | Self::InCluster(rank) = self {
            rank
        } else {
            Rank::Viewer
        };
        let rights = Rights { caller, needs };
        let is_anywhere = rights.projects().is_none_or(|projects| !projects.is_empty());
        let is_admitted = match self {
            Self::Anyone => true,
            Self::Domains(_) => is_anywhere,
            Self::InProject(_) => is_anywhere && !rights.caller.domains_only,
            Self::InCluster(_) => rights.reaches("", ""),
            Self::Nothing | Self::Member | Self::Control => false,
        };
        let name = &rights.caller.name;
        let refusal = match self {
            _ if is_admitted => return Ok(rights),
            _ if rights.caller.domains_only => format!("{name} is for domains alone, and may not do this"),
            Self::InCluster(_) => {
                format!("{name} may not do this, which takes the role {} in the whole cluster", needs.word())
            }
            _ => format!("{name} may not do this, which takes the role {}", needs.word()),
        };
        Err(Status::permission_denied(refusal))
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
