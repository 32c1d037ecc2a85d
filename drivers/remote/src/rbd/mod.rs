//! An image in a Ceph cluster, through Ceph's own librbd.
//!
//! Opening and closing an image block, without limit while the cluster is away, so each runs on a
//! thread of its own. Requests are started and collected on the engine's.

mod ffi;
mod lock;
mod open;
mod session;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context as _, anyhow};
use uuid::Uuid;
use vblk_os::{Doorbell, Interest, sandbox};

use crate::Rbd;
use crate::keep::Keep;
use crate::server::{Dialer, MAX_DATA, Shape, Site};
use ffi::{Image, Library};
use open::Source;
use session::{Closing, DEPTH, Session};

/// The most that one command zeroes or discards: librbd turns it into a request per object.
const MAX_RANGE: u64 = 64 << 20;

/// What the C library reads to look up a monitor's name.
const RESOLVER: [&str; 5] =
    ["/etc/nsswitch.conf", "/etc/host.conf", "/etc/hosts", "/etc/resolv.conf", "/etc/gai.conf"];

type Opened = anyhow::Result<(Image, Shape)>;

pub struct Dial {
    site: Rc<Site>,
    keep: Keep,
    source: Source,
    /// Each file that may matter, and which it was when the sandbox was made.
    files: Vec<(PathBuf, Option<u64>)>,
    /// Rung for every completion, and at the end of an attempt.
    bell: OwnedFd,
    /// An attempt cannot be cancelled. One that outlasts its timeout is waited for again.
    attempt: RefCell<Option<Receiver<Opened>>>,
    closing: Rc<Closing>,
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|it| it.ino())
}

impl Dial {
    /// Loads librbd, and confines this process, which must have no other thread.
    pub fn confined(site: Rc<Site>, target: Rbd, keep: Keep) -> anyhow::Result<Self> {
        let library = Library::load().map_err(|error| {
            anyhow!("Ceph's librbd, 16 or later, is needed: install the package librbd1 ({error})")
        })?;
        let source = Source { library, target };
        let keys = source.keys()?;
        let others = RESOLVER.map(PathBuf::from).into_iter().chain([source.target.conf.clone()]);
        let files = others.clone().chain(keys.clone()).map(|it| (it.clone(), inode(&it))).collect();
        // Ceph uses the first keyring that there is. A later one may be the administrator's.
        let readable: Vec<_> = others.chain(keys.into_iter().find(|it| it.exists())).collect();
        sandbox::ceph::confine(&readable).context("the sandbox could not be set up")?;

        let (bell, _) = Doorbell::pair()?;
        site.watch(&bell, Interest::Bell)?;
        let (attempt, closing) = Default::default();
        Ok(Self { site, keep, source, files, bell, attempt, closing })
    }

    fn begin(&self) -> anyhow::Result<Receiver<Opened>> {
        if let Some((path, _)) = self.files.iter().find(|(path, was)| inode(path) != *was) {
            // The sandbox admits files, not names, and only a new process gets a new one.
            log::warn!("{} has been replaced: starting again to read it", path.display());
            std::process::exit(0);
        }
        let (source, writes) = (self.source.clone(), self.site.settings().writes);
        let had = self.keep.disk().map(|disk| Uuid::from_bytes(disk.identity));
        let (bell, done) = (self.bell.try_clone()?, Doorbell::from(self.bell.try_clone()?));
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().name("rbd-open".into()).spawn(move || {
            let _ = sender.send(connect(&source, writes, had, bell));
            done.ring();
        })?;
        Ok(receiver)
    }
}

fn connect(source: &Source, writes: bool, had: Option<Uuid>, bell: OwnedFd) -> Opened {
    let (image, id) = source.open(!writes, bell)?;
    let node = Uuid::from_bytes(source.target.node);
    let (identity, refusal) = match writes.then(|| lock::take(&image, id, node, had)) {
        // Its header shows whether the other stack has gone on with our store.
        Some(Err(error)) if error.is::<lock::Lost>() => (id, Some(lock::Lost::WHY)),
        Some(tenure) => (tenure?, None),
        None => (id, None),
    };
    let shape = Shape {
        size: image.size()?,
        block_size: 512,
        read_only: !writes,
        identity: identity.into_bytes(),
        lasting_identity: id.into_bytes(),
        refusal,
        // The image's lock has been taken already.
        reserves: false,
        unmaps: true,
        // An OSD answers a write once every copy of it is durable.
        has_cache: false,
        max_data: MAX_DATA.into(),
        max_zeros: MAX_RANGE,
        max_discard: MAX_RANGE,
        depth: DEPTH,
    };
    Ok((image, shape))
}

impl Dialer for Dial {
    type Server = Session;

    async fn open(&self) -> anyhow::Result<(Session, Shape)> {
        let look = || {
            let attempt = self.attempt.take().map_or_else(|| self.begin(), Ok)?;
            let opened = attempt.try_recv().ok();
            self.attempt.replace(opened.is_none().then_some(attempt));
            opened.transpose()
        };
        let (image, shape) = self.site.until(self.site.settings().timeout, look).await?;
        Ok((Session::new(image, self.closing.clone()), shape))
    }
}
