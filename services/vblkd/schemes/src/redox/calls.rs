//! Takes calls off the sockets, and answers those that wait: for the backend, the router or the
//! supervisor.

use std::io;
use std::os::fd::{IntoRawFd, OwnedFd};

use redox_scheme::scheme::{IntoTag, Op as SchemeOp, OpRead, OpWrite};
use redox_scheme::{
    CallRequest, Id, OpenResult, Request, RequestKind, Response, SignalBehavior, Tag,
};
use syscall::{
    EACCES, EBUSY, EINVAL, EIO, EMFILE, ENOENT, ENOLCK, ENOSPC, ENOSYS, EOPNOTSUPP, EROFS, Error,
    O_ASYNC, O_DIRECTORY, O_STAT, O_WRONLY, Result, StdFsCallKind,
};
use vblk_front::schemes::{Access, Denial};
use vblk_os::{Slice, scheme};
use vblk_ring::{Op, Status};

use super::Server;
use super::handles::{self, Handle, View};
use crate::plain::{Call, Caller};
use crate::{Order, Owner};

/// The files in a drive's scheme whose content the supervisor gives.
const QUESTIONS: [&str; 3] = ["status", "identify", "health"];
const CONTROL_SOCKET: &str = "control.sock";
/// After a disk's name, it has the effect of `O_ASYNC`, for a program that cannot be given that.
const ASYNC_SUFFIX: &str = "+async";

/// Where the response to a call goes.
pub struct Reply {
    scheme: usize,
    tag: Tag,
}

/// A call that waits for a new seat.
pub enum Opening {
    Disk {
        reply: Reply,
        is_async: bool,
    },
    /// A ring to several parts of a drive, which was asked for on this handle of its folder.
    Ring {
        reply: Reply,
        folder: usize,
        names: Vec<String>,
    },
}

enum Waiting {
    Read(OpRead),
    Write(OpWrite),
    Flush(Tag),
}

/// A plain call, with the scheme that it came to.
pub struct Pending(usize, Waiting);

impl Pending {
    fn id(&self) -> (usize, Id) {
        match &self.1 {
            Waiting::Read(read) => (self.0, read.req_id()),
            Waiting::Write(write) => (self.0, write.req_id()),
            Waiting::Flush(tag) => (self.0, tag.id()),
        }
    }
}

impl Caller for Pending {
    fn receive(&mut self, at: usize, from: &Slice) {
        if let Waiting::Read(read) = &mut self.1 {
            from.read(0, &mut read.buf()[at..][..from.len()]);
        }
    }

    fn provide(&self, at: usize, into: &Slice) {
        if let Waiting::Write(write) = &self.1 {
            into.write(0, &write.buf()[at..][..into.len()]);
        }
    }
}

fn refusal(denial: Denial) -> Error {
    Error::new(match denial {
        Denial::NoSuchDisk => ENOENT,
        Denial::ReadOnly => EROFS,
        Denial::InUse => ENOLCK,
        Denial::Changing => EBUSY,
    })
}

/// Answers an open or a `dup` with a handle of ours, which becomes the caller's.
fn give_away(handle: io::Result<OwnedFd>) -> Result<OpenResult> {
    let busy =
        |error: io::Error| if error.kind() == io::ErrorKind::ResourceBusy { EBUSY } else { EIO };
    let handle = handle.map_err(|error| Error::new(busy(error)))?;
    Ok(OpenResult::OtherScheme { fd: handle.into_raw_fd().try_into().or(Err(Error::new(EIO)))? })
}

impl Server {
    pub(super) fn take_calls(&mut self, scheme: usize) {
        let mut requests = std::mem::take(&mut self.requests);
        loop {
            let socket = &self.schemes[scheme].socket;
            if let Err(error) = socket.read_requests(&mut requests, SignalBehavior::Restart)
                && error.errno != syscall::EAGAIN
            {
                log::error!(
                    "the calls to /scheme/{} cannot be read: {error}",
                    self.schemes[scheme].name
                );
            }
            let may_have_more = requests.len() == requests.capacity();
            for request in requests.drain(..) {
                let response = self.take(scheme, request);
                self.schemes[scheme].responses.extend(response);
            }
            if !may_have_more {
                return self.requests = requests;
            }
        }
    }

    fn take(&mut self, scheme: usize, request: Request) -> Option<Response> {
        match request.kind() {
            RequestKind::Call(call) => return self.call(scheme, call),
            RequestKind::SendFd(request) => return Some(Response::err(EOPNOTSUPP, request)),
            RequestKind::RecvFd(request) => return Some(Response::err(EOPNOTSUPP, request)),
            RequestKind::Cancellation(cancel) => {
                self.plain.give_up(|call| call.caller.id() == (scheme, cancel.id))
            }
            RequestKind::OnClose { id } => {
                if let Some(Handle::Disk { seat, .. } | Handle::Folder { seat: Some(seat) }) =
                    self.handles.try_remove(id)
                {
                    // The kernel cancels nothing for a caller that is killed.
                    self.plain.give_up(|call| call.target.seat == seat);
                    self.seats.remove_user(seat);
                }
            }
            _ => {}
        }
        None
    }

    fn call(&mut self, scheme: usize, call: CallRequest) -> Option<Response> {
        let caller = call.caller();
        let call = match call.op() {
            Ok(call) => call,
            Err(unknown) => return Some(Response::err(ENOSYS, unknown)),
        };
        let (id, process) = (call.file_id(), caller.pid.try_into().unwrap_or(u32::MAX));
        let (disk, is_folder) = match id.and_then(|id| self.handles.get(id)) {
            Some(&Handle::Disk { seat, is_async }) => {
                (self.seats.disk(seat).map(|it| (it.1, is_async)), false)
            }
            other => (None, matches!(other, Some(Handle::Root | Handle::Folder { .. }))),
        };
        let ((target, is_async), op, offset, len, flags, waiting) = match (call, disk) {
            (SchemeOp::Read(mut it), Some(disk)) => {
                (disk, Op::Read, it.offset, it.buf().len(), 0, Waiting::Read(it))
            }
            (SchemeOp::Write(it), Some(disk)) => {
                (disk, Op::Write, it.offset, it.buf().len(), it.flags, Waiting::Write(it))
            }
            (SchemeOp::Fsync { req, .. }, Some(disk)) => {
                (disk, Op::Flush, 0, 0, 0, Waiting::Flush(req))
            }
            (SchemeOp::StdFsCall(it), Some(disk))
                if it.metadata()[0] == StdFsCallKind::Fsync as u64 =>
            {
                (disk, Op::Flush, 0, 0, 0, Waiting::Flush(it.into_tag()))
            }
            (SchemeOp::OpenAt(open), _) if caller.uid != 0 => {
                return Some(Response::err(EACCES, open));
            }
            (SchemeOp::OpenAt(open), _)
                if is_folder
                    && open.flags() & (O_STAT | O_DIRECTORY) == 0
                    && !handles::is_the_folder(open.path()) =>
            {
                let (name, writes) =
                    (open.path().trim_matches('/').to_owned(), open.flags() & O_WRONLY != 0);
                self.open_file(Reply { scheme, tag: open.into_tag() }, &name, writes, process);
                return None;
            }
            (SchemeOp::Dup(dup), _) if dup.buf().starts_with(b"ring") => {
                let exports = String::from_utf8_lossy(&dup.buf()[b"ring".len()..]).into_owned();
                self.open_ring(Reply { scheme, tag: dup.into_tag() }, id?, &exports, process);
                return None;
            }
            (call, _) => {
                let Self { schemes, handles, disks, seats, .. } = self;
                let super::Scheme { name, state, .. } = &mut schemes[scheme];
                return Some(call.handle_sync(
                    caller,
                    &mut View { scheme: name, handles, disks, seats },
                    state,
                ));
            }
        };
        let (caller, write_through) =
            (Pending(scheme, waiting), !is_async && flags as usize & O_ASYNC == 0);
        self.seats.add_user(target.seat);
        self.plain.start(Call {
            caller,
            target,
            op,
            offset,
            len,
            write_through,
            is_impatient: false,
        });
        None
    }

    fn reply(&mut self, Reply { scheme, tag }: Reply, result: Result<OpenResult>) {
        self.schemes[scheme].responses.push_back(Response::open_dup_like(result, tag));
    }

    fn open_file(&mut self, reply: Reply, name: &str, writes: bool, process: u32) {
        if self.owner == Owner::Drive && QUESTIONS.contains(&name) {
            let (question, this) = (self.questions.insert(reply), self.this.clone());
            return self
                .supervisor
                .ask(name.into(), Box::new(move |it| this.send(Order::Answer(question, it))));
        } else if self.owner == Owner::Root && name == CONTROL_SOCKET {
            let theirs = scheme::stream()
                .map(|(ours, theirs)| (self.supervisor.serve_control(ours), theirs).1);
            return self.reply(reply, give_away(theirs));
        }
        let (name, is_async) =
            name.strip_suffix(ASYNC_SUFFIX).map_or((name, false), |it| (it, true));
        match self.disks.iter().find(|(_, it)| it.disk.name == name) {
            Some((&disk, _)) => self.open_seat(
                Opening::Disk { reply, is_async },
                process,
                vec![Some(Access { disk, writes })],
            ),
            None => self.reply(reply, Err(Error::new(ENOENT))),
        }
    }

    /// `ring` on a disk gives the client's end of a link, and so does `ring EXPORTS` on a drive's
    /// folder. Those are what [`vblk_vdisk::Connection::open`] lists, and are the disks' serials.
    fn open_ring(&mut self, reply: Reply, handle: usize, exports: &str, process: u32) {
        match self.handles.get(handle) {
            Some(&Handle::Disk { seat, .. }) if exports.is_empty() => {
                let ring = self.seats.make_ring(seat, |_| unreachable!("it has its one disk"));
                self.reply(reply, give_away(ring));
            }
            Some(Handle::Folder { seat: None }) if self.owner == Owner::Drive => {
                let words = || {
                    exports
                        .split_whitespace()
                        .map(|word| (word.starts_with('w'), word.get(1..).unwrap_or_default()))
                };
                let wanted = words().map(|(writes, name)| {
                    let (&disk, found) =
                        self.disks.iter().find(|(_, it)| it.disk.serial == name)?;
                    Some(Access { disk, writes: writes && !found.disk.read_only })
                });
                let (wanted, names) = (wanted.collect(), words().map(|it| it.1.into()).collect());
                self.open_seat(Opening::Ring { reply, folder: handle, names }, process, wanted);
            }
            _ => self.reply(reply, Err(Error::new(EINVAL))),
        }
    }

    fn open_seat(&mut self, opening: Opening, process: u32, wanted: Vec<Option<Access>>) {
        match (self.seats.open(process, wanted), opening) {
            (Some(seat), opening) => drop(self.openings.insert(seat, opening)),
            (None, Opening::Disk { reply, .. } | Opening::Ring { reply, .. }) => {
                self.reply(reply, Err(Error::new(EMFILE)))
            }
        }
    }

    pub(super) fn answer_openings(&mut self) {
        while let Some((seat, verdict)) = self.seats.decided.pop() {
            let verdict = verdict.map_err(refusal);
            let (reply, result) = match self.openings.remove(&seat).expect("a new seat has one") {
                Opening::Disk { reply, is_async } => (
                    reply,
                    verdict.and_then(|()| {
                        handles::insert(&mut self.handles, Handle::Disk { seat, is_async })
                    }),
                ),
                Opening::Ring { reply, folder, names } => {
                    (reply, verdict.and_then(|()| self.give_ring_to_folder(folder, seat, &names)))
                }
            };
            if result.is_err() {
                self.seats.remove_user(seat);
            }
            self.reply(reply, result);
        }
    }

    /// The seat lasts for as long as the folder's handle.
    fn give_ring_to_folder(
        &mut self,
        folder: usize,
        seat: usize,
        names: &[String],
    ) -> Result<OpenResult> {
        let Some(Handle::Folder { seat: place @ None }) = self.handles.get_mut(folder) else {
            return Err(Error::new(EBUSY));
        };
        let missing =
            |export: usize| format!("the drive serves no namespace or partition {}", names[export]);
        give_away(self.seats.make_ring(seat, missing)).inspect(|_| *place = Some(seat))
    }

    pub(super) fn answer_question(
        &mut self,
        question: usize,
        answer: std::result::Result<String, String>,
    ) {
        let Some(reply) = self.questions.try_remove(question) else { return };
        let text = answer.inspect_err(|why| log::warn!("{why}")).or(Err(Error::new(EIO)));
        let opened = text.and_then(|text| handles::insert(&mut self.handles, Handle::Text(text)));
        self.reply(reply, opened);
    }

    pub(super) fn answer_plain_calls(&mut self) {
        for (Call { caller: Pending(scheme, waiting), target, .. }, result) in
            self.plain.finished.drain(..)
        {
            let result = result.map_err(|status| match status {
                Status::NoSpace | Status::Full => Error::new(ENOSPC),
                Status::ReadOnly => Error::new(EROFS),
                _ => Error::new(EIO),
            });
            self.seats.remove_user(target.seat);
            self.schemes[scheme].responses.push_back(match waiting {
                Waiting::Read(read) => Response::new(result, read),
                Waiting::Write(write) => Response::new(result, write),
                Waiting::Flush(tag) => Response::new(result, tag),
            });
        }
    }
}
