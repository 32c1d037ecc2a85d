//! Serves every disk under Redox's schemes. This file takes calls off the sockets and answers the
//! ones that wait for a disk; `handles.rs` has the others.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use redox_scheme::scheme::{IntoTag, Op as SchemeOp, OpRead, OpWrite, SchemeState};
use redox_scheme::{CallRequest, Id, Request, RequestKind, Response, SignalBehavior, Socket, Tag};
use slab::Slab;
use syscall::{EINVAL, EIO, ENOSPC, ENOSYS, EOPNOTSUPP, EROFS, Error, O_ASYNC, StdFsCallKind};
use vblk_os::{Interest, Ready, Slice, scheme, shm};
use vblk_ring::{Op, Status};

use super::directory::Directory;
use super::handles::{self, Handle, View};
use super::plain::{self, Call, Caller, Plain};
use super::ring::Rings;
use crate::warnings::Warnings;
use crate::{FrontEnd, News, Port};

const BATCH: usize = 64;
/// The files in a drive's scheme whose content the supervisor gives.
const QUESTIONS: [&str; 3] = ["status", "identify", "health"];

enum Waiting {
    Read(OpRead),
    Write(OpWrite),
    Flush(Tag),
}

/// A call, with the scheme that it came to and the handle that it was made on.
struct Pending(usize, Waiting, Option<usize>);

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

struct Scheme {
    name: String,
    socket: Socket,
    state: SchemeState,
    may_have_calls: bool,
    responses: VecDeque<Response>,
}

pub struct Schemes {
    schemes: Vec<Scheme>,
    handles: Slab<Handle>,
    directory: Directory,
    plain: Plain<Pending>,
    rings: Rings,
    questions: Slab<(usize, Tag)>,
    requests: Vec<Request>,
}

impl Schemes {
    /// Must be called before the sandbox is closed, and by the thread that will serve them.
    pub fn open(
        names: &[String],
        of_a_drive: bool,
        port: &dyn Port,
    ) -> io::Result<Box<dyn FrontEnd>> {
        let (mut handles, mut schemes) = (Slab::new(), Vec::new());
        for (name, id) in names.iter().zip(0..) {
            let socket = scheme::create(name, handles.insert(Handle::Folder { opened: false }))?;
            port.poller().add(scheme::handle(&socket), port.key(id), Interest::Edge)?;
            let (name, state, responses) = (name.clone(), SchemeState::new(), VecDeque::new());
            schemes.push(Scheme { name, socket, state, may_have_calls: true, responses });
        }
        // It holds the data of every disk, which only a drive's own driver may see.
        let staging = match of_a_drive {
            true => shm::map_lendable(shm::create("vblk-staging", plain::STAGING_BYTES)?)?,
            false => Slice::anonymous(plain::STAGING_BYTES)?,
        };
        let mut directory = Directory::default();
        directory.of_a_drive = of_a_drive;
        Ok(Box::new(Self {
            schemes,
            handles,
            directory,
            plain: Plain::new(staging),
            rings: Rings::new(Warnings::new(&names.join(", "), "scheme")),
            questions: Slab::new(),
            requests: Vec::with_capacity(BATCH),
        }))
    }

    fn take(&mut self, index: usize, request: Request, port: &mut dyn Port) -> Option<Response> {
        match request.kind() {
            RequestKind::Call(call) => return self.call(index, call, port),
            RequestKind::SendFd(request) => return Some(Response::err(EOPNOTSUPP, request)),
            RequestKind::RecvFd(request) => return Some(Response::err(EOPNOTSUPP, request)),
            RequestKind::Cancellation(cancel) => {
                let calls =
                    self.plain.calls().filter(|call| call.caller.id() == (index, cancel.id));
                calls.for_each(|call| call.impatient = true);
            }
            RequestKind::OnClose { id } => {
                // The kernel cancels nothing for a caller that is killed.
                let calls = self.plain.calls().filter(|call| call.caller.2 == Some(id));
                calls.for_each(|call| call.impatient = true);
                self.handles.try_remove(id);
                self.rings.close_handle(id, port);
            }
            _ => {}
        }
        None
    }

    fn call(&mut self, index: usize, call: CallRequest, port: &mut dyn Port) -> Option<Response> {
        let caller = call.caller();
        let call = match call.op() {
            Ok(call) => call,
            Err(unknown) => return Some(Response::err(ENOSYS, unknown)),
        };
        let handle = call.file_id();
        let claim = match handle.and_then(|id| self.handles.get(id)) {
            Some(Handle::Disk { claim, usable: true }) => Some(claim.clone()),
            _ => None,
        };
        let (claim, op, offset, len, flags, waiting) = match (call, claim) {
            (SchemeOp::Read(mut it), Some(claim)) => {
                (claim, Op::Read, it.offset, it.buf().len(), 0, Waiting::Read(it))
            }
            (SchemeOp::Write(it), Some(claim)) => {
                (claim, Op::Write, it.offset, it.buf().len(), it.flags, Waiting::Write(it))
            }
            (SchemeOp::Fsync { req, .. }, Some(claim)) => {
                (claim, Op::Flush, 0, 0, 0, Waiting::Flush(req))
            }
            (SchemeOp::StdFsCall(it), Some(claim))
                if it.metadata()[0] == StdFsCallKind::Fsync as u64 =>
            {
                (claim, Op::Flush, 0, 0, 0, Waiting::Flush(it.into_tag()))
            }
            (SchemeOp::OpenAt(open), _)
                if self.directory.of_a_drive
                    && caller.uid == 0
                    && QUESTIONS.contains(&open.path()) =>
            {
                let method = open.path().to_owned();
                port.ask(self.questions.insert((index, open.into_tag())), &method);
                return None;
            }
            (call, _) => {
                let Self { schemes, handles, directory, rings, .. } = self;
                let Scheme { name, state, .. } = &mut schemes[index];
                return Some(call.handle_sync(
                    caller,
                    &mut View { scheme: name, handles, directory, rings, port },
                    state,
                ));
            }
        };
        let (caller, write_through) =
            (Pending(index, waiting, handle), flags as usize & O_ASYNC == 0);
        self.plain.start(Call { caller, claim, op, offset, len, write_through, impatient: false });
        None
    }
}

impl FrontEnd for Schemes {
    fn event(&mut self, id: u32, _: Ready, port: &mut dyn Port) {
        match self.schemes.get_mut(id as usize) {
            Some(scheme) => scheme.may_have_calls = true,
            None => self.rings.event(id, port),
        }
    }

    fn hear(&mut self, news: News, port: &mut dyn Port) {
        match news {
            News::Opened(number, disk) | News::Changed(number, disk, _) => {
                self.directory.add(number, disk)
            }
            News::Closed(number) => {
                self.directory.remove(number);
                self.rings.close(Some(number), port);
            }
            News::Evicted => {
                for (_, handle) in &mut self.handles {
                    if let Handle::Disk { claim, .. } = handle
                        && claim.is_evicted()
                    {
                        claim.stop_writing();
                    }
                }
                self.plain.calls().for_each(|call| call.impatient |= call.claim.is_evicted());
                self.rings.hang_up_on_the_evicted(port);
            }
            News::Identified(..) => {}
            News::Answer(question, answer) => {
                let Some((index, tag)) = self.questions.try_remove(question) else { return };
                let answer = answer
                    .inspect_err(|why| self.rings.warnings.warn(why))
                    .or(Err(Error::new(EIO)));
                let opened =
                    answer.and_then(|text| handles::insert(&mut self.handles, Handle::Text(text)));
                self.schemes[index].responses.push_back(Response::open_dup_like(opened, tag));
            }
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = false;
        for index in 0..self.schemes.len() {
            if self.schemes[index].may_have_calls {
                let mut requests = std::mem::take(&mut self.requests);
                let _ = self.schemes[index]
                    .socket
                    .read_requests(&mut requests, SignalBehavior::Restart);
                self.schemes[index].may_have_calls = requests.len() == requests.capacity();
                for request in requests.drain(..) {
                    let response = self.take(index, request, port);
                    self.schemes[index].responses.extend(response);
                    worked = true;
                }
                self.requests = requests;
            }
        }
        self.plain.poll(port) | self.rings.poll(port) | worked
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        if token & plain::TOKEN == 0 {
            return self.rings.complete(token, status);
        }
        // Nothing is acknowledged after a disk's last flush has begun.
        let is_open =
            self.plain.call(token).is_some_and(|call| self.directory.is_open(call.claim.number));
        self.plain.complete(token, if is_open { status } else { Status::Io });
    }

    fn is_abandoned(&self, token: u64) -> bool {
        match token & plain::TOKEN {
            0 => self.rings.is_abandoned(token),
            _ => self
                .plain
                .call(token)
                .is_none_or(|call| call.impatient || !self.directory.is_open(call.claim.number)),
        }
    }

    fn publish(&mut self, _: &mut dyn Port) {
        self.rings.publish();
        for (Pending(index, waiting, _), result) in self.plain.finished.drain(..) {
            let result = result.map_err(|status| match status {
                Status::NoSpace | Status::Full => Error::new(ENOSPC),
                Status::ReadOnly => Error::new(EROFS),
                Status::Invalid => Error::new(EINVAL),
                _ => Error::new(EIO),
            });
            self.schemes[index].responses.push_back(match waiting {
                Waiting::Read(read) => Response::new(result, read),
                Waiting::Write(write) => Response::new(result, write),
                Waiting::Flush(tag) => Response::new(result, tag),
            });
        }
        for Scheme { socket, responses, .. } in &mut self.schemes {
            while !responses.is_empty() {
                // The kernel stops at one that it cannot take, whose caller is gone.
                if socket.write_responses(responses, SignalBehavior::Restart).is_err() {
                    responses.pop_front();
                }
            }
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let calls = self.plain.is_due || self.schemes.iter().any(|scheme| scheme.may_have_calls);
        !calls && self.rings.prepare_to_sleep()
    }

    fn awake(&mut self) {
        self.rings.awake();
    }

    fn needs_events(&self) -> bool {
        self.handles.len() > self.schemes.len()
    }

    fn has_clients(&self, disk: usize) -> bool {
        self.directory.is_claimed(disk)
    }

    fn stranded(&self) -> Option<String> {
        let open = self.handles.iter().filter(|(_, it)| matches!(it, Handle::Disk { .. })).count();
        match open.max(self.rings.clients()) {
            0 => None,
            1 => Some("the schemes have 1 client".into()),
            clients => Some(format!("the schemes have {clients} clients")),
        }
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.rings.close(None, port);
    }
}
