//! Does what the leader asks for in a visit: sends, receives, builds, browses, and saves or loads snapshots.

use std::io::{self, BufWriter, Write};
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::io::StreamReader;
use zarpa_proto::v1::{Chore, Done, Item, Receive, Sort, chore, frame};
use zarpa_proto::visit::{End, FRAME_SIZE, Inbox, Outbox};

use crate::assignments::Assignments;
use crate::docker::built;
use crate::runtime::Failure;
use crate::{Shared, snapshots, stock, volumes};

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        Self::other(failure.detail)
    }
}

/// On a thread of its own.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// It is given up once the leader has left.
pub(crate) async fn run(shared: Arc<Shared>, assignments: Arc<Mutex<Assignments>>, chore: Chore, end: End) {
    let outbox = end.outbox.clone();
    let work = async {
        match chore.kind.ok_or_else(|| io::Error::other("this node's version does not know the chore"))? {
            chore::Kind::Send(item) => send(&shared, &item, end.outbox).await.map(|()| Done::default()),
            chore::Kind::Receive(order) => receive(shared, order, end.inbox).await,
            chore::Kind::Build(order) => {
                stock::check_id(&order.id)?;
                Ok(Done { image: Some(built::build(&shared, order, end.inbox).await?), ..Done::default() })
            }
            chore::Kind::List(browse) => {
                blocking(move || volumes::list(&volumes::open(&shared.config, &browse.data)?, &browse)).await
            }
            chore::Kind::Read(browse) => {
                let file = volumes::open(&shared.config, &browse.data)?.file(browse.path.as_ref())?;
                end.outbox.pour_all(tokio::fs::File::from(file)).await.map(|()| Done::default())
            }
            chore::Kind::Shelving(order) => snapshots::run(shared, assignments, order, end).await,
        }
    };
    let done = tokio::select! {
        done = work => done,
        () = outbox.0.closed() => return,
    };
    let _ = outbox
        .send(done.map_or_else(|error| frame::Kind::Error(error.to_string()), |it| frame::Kind::Done(it.into())))
        .await;
}

async fn send(shared: &Shared, item: &Item, outbox: Outbox) -> io::Result<()> {
    let id = stock::check_id(&item.id)?;
    match item.sort() {
        Sort::Source => outbox.pour_all(tokio::fs::File::open(stock::sources(&shared.config)?.join(id)).await?).await,
        Sort::Image => outbox.pour_all(StreamReader::new(pin!(built::save(shared, id).await?))).await,
        Sort::Volume => {
            let tree = volumes::open(&shared.config, id)?;
            let pack = move || {
                let mut output = BufWriter::with_capacity(FRAME_SIZE, &outbox);
                volumes::pack(tree, &mut output)?;
                output.flush()?;
                outbox.blocking_send(frame::Kind::End(true))
            };
            blocking(pack).await
        }
    }
}

async fn receive(shared: Arc<Shared>, Receive { item, any_links }: Receive, mut inbox: Inbox) -> io::Result<Done> {
    let item = item.unwrap_or_default();
    let digest = match item.sort() {
        Sort::Source => blocking(move || stock::receive_source(&shared.config, &item.id, inbox.reader())).await?,
        Sort::Image => built::load(&shared, built::data_of(inbox)).await.map(|()| String::new())?,
        Sort::Volume => {
            let directory = volumes::directory(&shared.config, &item.id)?;
            blocking(move || volumes::unpack(inbox.reader(), directory, any_links)).await.map(|()| String::new())?
        }
    };
    Ok(Done { digest, ..Done::default() })
}
