//! Requests to one open image.
//!
//! Data goes through the image's own buffers: after a timeout the router takes its buffers back,
//! while librbd cannot be made to let go of a request.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use vblk_os::Slice;
use vblk_ring::{Op, Status};

use super::ffi::Image;
use crate::server::{Command, MAX_DATA, Server};

pub const DEPTH: u16 = 128;
/// How long a process that is stopping waits to give the lock back.
const FAREWELL: Duration = Duration::from_secs(3);
const EIO: i32 = 5;
const EBLOCKLISTED: i32 = 108;

pub struct Session {
    /// Gone only while this is dropped.
    image: Option<Image>,
    /// By id, where the data of a read in flight is to go.
    reads: Vec<Option<Slice>>,
    refusal: Option<io::Error>,
    closing: Rc<Closing>,
}

/// The threads that close images. Dropping it gives them a moment, so that after a clean stop
/// anyone can have the image at once.
#[derive(Default)]
pub struct Closing(RefCell<Vec<JoinHandle<()>>>);

impl Session {
    pub fn new(mut image: Image, closing: Rc<Closing>) -> Self {
        image.add_slots(DEPTH.into(), MAX_DATA as usize);
        Self { image: Some(image), reads: vec![None; DEPTH.into()], refusal: None, closing }
    }
}

impl Server for Session {
    fn submit(&mut self, id: u16, Command { op, offset, len, data }: Command) {
        let (image, slot) = (self.image.as_mut().expect("it is open"), usize::from(id));
        let len = usize::try_from(len).expect("within the limits");
        match data {
            Some(data) if op == Op::Write => data.read(0, &mut image.buffer(slot)[..len]),
            data => self.reads[slot] = data,
        }
        if let Err(error) = image.aio_start(slot, op, offset, len) {
            self.refusal = Some(error);
        }
    }

    fn poll(&mut self, done: &mut Vec<(u16, Status)>) -> anyhow::Result<bool> {
        self.refusal.take().map_or(Ok(()), Err).context("librbd refused a request")?;
        let (image, before) = (self.image.as_mut().expect("it is open"), done.len());
        while let Some((slot, result)) = image.aio_finished() {
            if let (Some(data), Ok(len)) = (self.reads[slot].take(), &result) {
                ensure!(*len == data.len(), "the image has shrunk");
                data.write(0, &image.buffer(slot)[..*len]);
            }
            done.push((slot.try_into()?, result.map_or_else(status_of, |_| Ok(Status::Ok))?));
        }
        Ok(done.len() > before)
    }
}

/// An error that is not about one request ends the connection.
fn status_of(error: io::Error) -> anyhow::Result<Status> {
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => Ok(Status::NoSpace),
        (ErrorKind::PermissionDenied, _) | (_, Some(EIO)) => {
            log::warn!("a request failed: {error}");
            Ok(Status::Io)
        }
        (ErrorKind::ReadOnlyFilesystem, _) => bail!("the image's lock has been lost"),
        (_, Some(EBLOCKLISTED)) => bail!("the cluster has blocklisted this client"),
        _ => Err(error).context("a request failed"),
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let (image, mut threads) = (self.image.take(), self.closing.0.borrow_mut());
        threads.retain(|thread| !thread.is_finished());
        threads.extend(thread::Builder::new().name("rbd-close".into()).spawn(|| drop(image)));
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        let start = Instant::now();
        while start.elapsed() < FAREWELL && !self.0.get_mut().iter().all(JoinHandle::is_finished) {
            thread::sleep(Duration::from_millis(5));
        }
    }
}
