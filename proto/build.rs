//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=zarpa");
    let files = protox::compile(["zarpa/v1/control.proto", "zarpa/v1/cluster.proto", "zarpa/v1/raft.proto"], ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), protox::prost::Message::encode_to_vec(&files))?;
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed(".zarpa.v1.Route.certificate")
        .boxed(".zarpa.v1.App.health")
        .boxed(".zarpa.v1.App.tls")
        .skip_debug([".zarpa.v1.Certificate", ".zarpa.v1.Issuer", ".zarpa.v1.Identity"])
        .compile_fds(files)?;
    Ok(())
}
