//! Looking inside an app on a node that nobody can dial.

use super::Land;
use super::Place::NoUdp;
use crate::apps::web;
use crate::support::images::install_server;
use crate::team::inside::look_inside;

#[tokio::test]
async fn an_instance_behind_nat_is_entered_like_any_other() {
    let Some(mut land) = Land::start(&[]).await else { return };
    land.prepare(NoUdp, "--allow-commands").await.launch().await;
    let directory = tempfile::tempdir().unwrap();
    let server = install_server(directory.path()).unwrap();
    land.nodes[0].apply(&web(&format!("command = ['{}']\nenv.SAY = 'v1'\nsleep = '1h'", server.display()))).await;
    look_inside(&land.nodes[0]).await;
    land.nodes[1].stop();
}
