//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=zarpa");
    let services = "control apps domains mesh people secrets operations volumes github cluster raft handover";
    let files = protox::compile(services.split(' ').map(|name| format!("zarpa/v1/{name}.proto")), ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), protox::prost::Message::encode_to_vec(&files))?;
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed(".zarpa.v1.Route.certificate")
        .boxed(".zarpa.v1.Route.conditions")
        .boxed(".zarpa.v1.Route.rewrite")
        .boxed(".zarpa.v1.Route.policy")
        .boxed(".zarpa.v1.App.policy")
        .boxed(".zarpa.v1.App.files")
        .boxed(".zarpa.v1.App.fence")
        .boxed(".zarpa.v1.App.health")
        .boxed(".zarpa.v1.App.tls")
        .boxed(".zarpa.v1.App.workload")
        .boxed(".zarpa.v1.App.replicas")
        .boxed(".zarpa.v1.App.sleep")
        .boxed(".zarpa.v1.App.rollout")
        .boxed(".zarpa.v1.App.routines")
        .boxed(".zarpa.v1.Workload.build")
        .boxed(".zarpa.v1.Workload.health")
        .boxed(".zarpa.v1.Release.workload")
        .boxed(".zarpa.v1.Release.pin")
        .boxed(".zarpa.v1.Deployment.rollout")
        .boxed(".zarpa.v1.Deployment.earlier")
        .boxed(".zarpa.v1.Deployment.declared")
        .boxed(".zarpa.v1.Acme.primary")
        .boxed(".zarpa.v1.Acme.fallback")
        .boxed(".zarpa.v1.Acme.dns")
        .boxed(".zarpa.v1.Issuance.order")
        .boxed(".zarpa.v1.BackupPlan.destination")
        .boxed(".zarpa.v1.Archive.destination")
        .boxed(".zarpa.v1.Cluster.restoration")
        .boxed(".zarpa.v1.Object.kind.run")
        .boxed(".zarpa.v1.Object.kind.repository")
        .boxed(".zarpa.v1.Object.kind.track")
        .boxed(".zarpa.v1.Artifact.image")
        .boxed(".zarpa.v1.Frame.kind.open")
        .boxed(".zarpa.v1.Frame.kind.done")
        .boxed(".zarpa.v1.Visit.kind.chore")
        .bytes(".zarpa.v1.Frame")
        .skip_debug([".zarpa.v1.Certificate", ".zarpa.v1.Issuer", ".zarpa.v1.Identity", ".zarpa.v1.Hidden"])
        .compile_fds(files)?;
    Ok(())
}
