//! librados and librbd, loaded at run time, behind safe types. All of this crate's `unsafe` is here.
//!
//! Both libraries are thread-safe. Every call that is not named `aio` may block without limit, and
//! so may dropping a [`Client`] or an [`Image`].

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, NonNull, null, null_mut};

use vblk_ring::Op;

type Handle = *mut c_void;
type Text = *const c_char;

const LOCK_MODE_EXCLUSIVE: c_int = 0;
const EVENT_TYPE_EVENTFD: c_int = 2;
/// More than any text or list that we ask for. A longer one is an error.
const ROOM: usize = 4096;

/// `rbd_image_watcher_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Watcher(Text, i64, u64);

/// `rbd_config_option_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Setting(Text, Text, c_int);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            /// Loads librbd, and with it librados, for the life of the process.
            pub fn load() -> Result<&'static Self, libloading::Error> {
                // SAFETY: its initialisers ask nothing of us, and it is never unloaded.
                let file = Box::leak(Box::new(unsafe { libloading::Library::new("librbd.so.1") }?));
                // SAFETY: the types are those of librbd.h and librados.h for this soname.
                Ok(Box::leak(Box::new(unsafe {
                    Self { $($name: *file.get(stringify!($name).as_bytes())?,)* }
                })))
            }
        }
    };
}

functions! {
    rados_create(*mut Handle, Text) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_get(Handle, Text, *mut u8, usize) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_cluster_fsid(Handle, *mut u8, usize) -> c_int;
    rados_shutdown(Handle);
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_set_namespace(Handle, Text);
    rados_ioctx_destroy(Handle);
    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_id(Handle, *mut u8, usize) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut Setting, c_int);
    rbd_metadata_get(Handle, Text, *mut u8, *mut usize) -> c_int;
    rbd_metadata_set(Handle, Text, Text) -> c_int;
    rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    rbd_watchers_list_cleanup(*mut Watcher, usize);
    rbd_lock_get_owners(Handle, *mut c_int, *mut Text, *mut usize) -> c_int;
    rbd_lock_get_owners_cleanup(*mut Text, usize);
    rbd_lock_acquire(Handle, c_int) -> c_int;
    rbd_lock_break(Handle, c_int, Text) -> c_int;
    rbd_set_image_notification(Handle, c_int, c_int) -> c_int;
    rbd_poll_io_events(Handle, *mut Handle, c_int) -> c_int;
    rbd_aio_create_completion(*mut c_void, *const c_void, *mut Handle) -> c_int;
    rbd_aio_read(Handle, u64, usize, *mut u8, Handle) -> c_int;
    rbd_aio_write(Handle, u64, usize, *const u8, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
    rbd_aio_discard(Handle, u64, u64, Handle) -> c_int;
    rbd_aio_flush(Handle, Handle) -> c_int;
    rbd_aio_get_arg(Handle) -> *mut c_void;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
}

fn check(result: c_int) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::from_raw_os_error(result.saturating_neg()))
}

/// What `fill` writes, given [`ROOM`] bytes.
fn text(fill: impl FnOnce(*mut u8) -> c_int) -> io::Result<String> {
    let mut bytes = [0; ROOM];
    check(fill(bytes.as_mut_ptr()))?;
    Ok(CStr::from_bytes_until_nul(&bytes).map_err(io::Error::other)?.to_string_lossy().into())
}

/// # Safety
/// `text` is a C string.
unsafe fn copy(text: Text) -> String {
    // SAFETY: the caller says so.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// One client of a cluster, with threads and an address of its own.
pub struct Client {
    library: &'static Library,
    rados: Handle,
    /// Null until a pool is entered.
    pool: Handle,
}

impl Client {
    pub fn new(library: &'static Library, user: &CStr) -> io::Result<Self> {
        let mut rados = null_mut();
        // SAFETY: it is given a place for the handle, and a C string.
        check(unsafe { (library.rados_create)(&mut rados, user.as_ptr()) })?;
        Ok(Self { library, rados, pool: null_mut() })
    }

    pub fn read_config(&self, path: &CStr) -> io::Result<()> {
        // SAFETY: the handle is live, and the path is a C string.
        check(unsafe { (self.library.rados_conf_read_file)(self.rados, path.as_ptr()) }).map(drop)
    }

    pub fn get(&self, name: &CStr) -> io::Result<String> {
        // SAFETY: the handle is live, and `text` gives that much room.
        text(|to| unsafe { (self.library.rados_conf_get)(self.rados, name.as_ptr(), to, ROOM) })
    }

    pub fn set(&self, name: &CStr, value: &CStr) -> io::Result<()> {
        // SAFETY: the handle is live, and both are C strings.
        check(unsafe { (self.library.rados_conf_set)(self.rados, name.as_ptr(), value.as_ptr()) })
            .map(drop)
    }

    /// Gives the cluster's UUID.
    pub fn connect(&self) -> io::Result<String> {
        // SAFETY: the handle is live.
        check(unsafe { (self.library.rados_connect)(self.rados) })?;
        // SAFETY: it is now connected, and `text` gives that much room.
        text(|to| unsafe { (self.library.rados_cluster_fsid)(self.rados, to, ROOM) })
    }

    pub fn enter(&mut self, pool: &CStr, namespace: &CStr) -> io::Result<()> {
        assert!(self.pool.is_null());
        // SAFETY: the handle is live, the names are C strings, and the pool is used only if made.
        unsafe {
            check((self.library.rados_ioctx_create)(self.rados, pool.as_ptr(), &mut self.pool))?;
            (self.library.rados_ioctx_set_namespace)(self.pool, namespace.as_ptr());
        }
        Ok(())
    }

    /// Opens an image of the pool. Its completions will be counted on `bell`, an eventfd.
    pub fn open(self, name: &CStr, read_only: bool, bell: OwnedFd) -> io::Result<Image> {
        assert!(!self.pool.is_null());
        let (library, mut handle) = (self.library, null_mut());
        let open = if read_only { library.rbd_open_read_only } else { library.rbd_open };
        // SAFETY: the pool is live, and outlives the image, which owns its client.
        check(unsafe { open(self.pool, name.as_ptr(), &mut handle, null()) })?;
        let image = Image { library, handle, bell, slots: Vec::new(), _client: self };
        let bell = image.bell.as_raw_fd();
        // SAFETY: the image is open, and keeps the eventfd until it has been closed.
        check(unsafe { (library.rbd_set_image_notification)(handle, bell, EVENT_TYPE_EVENTFD) })?;
        Ok(image)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the handles are live, any image has been closed, and neither is used again.
        unsafe {
            if !self.pool.is_null() {
                (self.library.rados_ioctx_destroy)(self.pool);
            }
            (self.library.rados_shutdown)(self.rados);
        }
    }
}

/// A buffer, which is librbd's while there is a completion.
struct Slot {
    buffer: Vec<u8>,
    completion: Option<NonNull<c_void>>,
}

pub struct Image {
    library: &'static Library,
    handle: Handle,
    bell: OwnedFd,
    slots: Vec<Slot>,
    _client: Client,
}

// SAFETY: none of the libraries' handles is tied to a thread.
unsafe impl Send for Image {}

impl Image {
    /// Unlike its name, this is never given to another image of the pool.
    pub fn id(&self) -> io::Result<String> {
        // SAFETY: the image is open, and `text` gives that much room.
        text(|to| unsafe { (self.library.rbd_get_id)(self.handle, to, ROOM) })
    }

    pub fn size(&self) -> io::Result<u64> {
        let mut size = 0;
        // SAFETY: the image is open, and it is given a place for the number.
        check(unsafe { (self.library.rbd_get_size)(self.handle, &mut size) }).map(|_| size)
    }

    pub fn features(&self) -> io::Result<u64> {
        let mut bits = 0;
        // SAFETY: the image is open, and it is given a place for the number.
        check(unsafe { (self.library.rbd_get_features)(self.handle, &mut bits) }).map(|_| bits)
    }

    /// The names and values in force, after the pool's and the image's own overrides.
    pub fn settings(&self) -> io::Result<Vec<(String, String)>> {
        let mut list = vec![Setting(null(), null(), 0); ROOM];
        let (at, mut count) = (list.as_mut_ptr(), ROOM.try_into().map_err(io::Error::other)?);
        // SAFETY: there is room for `count`. It says how many it filled with C strings, which
        // are copied before they are freed.
        unsafe {
            check((self.library.rbd_config_image_list)(self.handle, at, &mut count))?;
            let all = (0..check(count)?).map(|i| *at.add(i)).map(|it| (copy(it.0), copy(it.1)));
            let all = all.collect();
            (self.library.rbd_config_image_list_cleanup)(at, count);
            Ok(all)
        }
    }

    pub fn metadata(&self, key: &CStr) -> io::Result<String> {
        let (get, mut room) = (self.library.rbd_metadata_get, ROOM);
        // SAFETY: the image is open, and `text` gives that much room.
        text(|to| unsafe { get(self.handle, key.as_ptr(), to, &mut room) })
    }

    pub fn set_metadata(&self, key: &CStr, value: &CStr) -> io::Result<()> {
        // SAFETY: the image is open, and both are C strings.
        check(unsafe { (self.library.rbd_metadata_set)(self.handle, key.as_ptr(), value.as_ptr()) })
            .map(drop)
    }

    /// The addresses of the clients that have it open, as far as Ceph knows.
    pub fn watchers(&self) -> io::Result<Vec<String>> {
        let mut list = vec![Watcher(null(), 0, 0); ROOM];
        let (at, mut count) = (list.as_mut_ptr(), ROOM);
        // SAFETY: as in `settings`.
        unsafe {
            check((self.library.rbd_watchers_list)(self.handle, at, &mut count))?;
            let all = (0..count).map(|i| copy((*at.add(i)).0)).collect();
            (self.library.rbd_watchers_list_cleanup)(at, count);
            Ok(all)
        }
    }

    /// The address of the client that has the exclusive lock. With none, it is `NotFound`.
    pub fn lock_owner(&self) -> io::Result<String> {
        let (mut mode, mut owner, mut count) = (0, null(), 1);
        // SAFETY: there is room for one C string, which is copied, if given, before it is freed.
        unsafe {
            let get = self.library.rbd_lock_get_owners;
            check(get(self.handle, &mut mode, &mut owner, &mut count))?;
            let address = (count == 1).then(|| copy(owner));
            (self.library.rbd_lock_get_owners_cleanup)(&mut owner, count);
            address.ok_or(io::ErrorKind::NotFound.into())
        }
    }

    /// Takes the exclusive lock, and refuses it to every other client until the image is closed.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the image is open.
        check(unsafe { (self.library.rbd_lock_acquire)(self.handle, LOCK_MODE_EXCLUSIVE) })
            .map(drop)
    }

    /// Blocklists the client at `owner`, if it has the lock, and frees that.
    pub fn break_lock(&self, owner: &CStr) -> io::Result<()> {
        let break_lock = self.library.rbd_lock_break;
        // SAFETY: the image is open, and the address is a C string.
        check(unsafe { break_lock(self.handle, LOCK_MODE_EXCLUSIVE, owner.as_ptr()) }).map(drop)
    }

    /// Makes room for `count` more requests at a time, each with a buffer of `len` bytes.
    pub fn add_slots(&mut self, count: usize, len: usize) {
        self.slots.extend((0..count).map(|_| Slot { buffer: vec![0; len], completion: None }));
    }

    /// Panics if the slot has a request in flight.
    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(self.slots[slot].completion.is_none(), "the slot is in use");
        &mut self.slots[slot].buffer
    }

    /// Starts a request. A read or a write uses the start of the slot's buffer.
    pub fn aio_start(&mut self, slot: usize, op: Op, offset: u64, len: usize) -> io::Result<()> {
        let (library, image, mut completion) = (self.library, self.handle, null_mut());
        let has_data = matches!(op, Op::Read | Op::Write);
        let data = self.buffer(slot)[..if has_data { len } else { 0 }].as_mut_ptr();
        // SAFETY: the image is open, and `data` has `len` bytes where it is used. Those are not
        // touched or freed until the completion has come back or the image has been closed.
        unsafe {
            let tag = ptr::without_provenance_mut(slot);
            check((library.rbd_aio_create_completion)(tag, null(), &mut completion))?;
            let started = match op {
                Op::Read => (library.rbd_aio_read)(image, offset, len, data, completion),
                Op::Write => (library.rbd_aio_write)(image, offset, len, data, completion),
                Op::Flush => (library.rbd_aio_flush)(image, completion),
                Op::Discard => (library.rbd_aio_discard)(image, offset, len as u64, completion),
                _ => (library.rbd_aio_write_zeroes)(image, offset, len, completion, 0, 0),
            };
            check(started).inspect_err(|_| (library.rbd_aio_release)(completion))?;
        }
        self.slots[slot].completion = NonNull::new(completion);
        Ok(())
    }

    /// A slot whose request has finished, and the result: for a read, how many bytes there are.
    pub fn aio_finished(&mut self) -> Option<(usize, io::Result<usize>)> {
        let (library, mut completion) = (self.library, null_mut());
        // SAFETY: there is room for one. It is one of ours, is given once, and is released last.
        let (slot, result) = unsafe {
            if (library.rbd_poll_io_events)(self.handle, &mut completion, 1) != 1 {
                return None;
            }
            let slot = (library.rbd_aio_get_arg)(completion).addr();
            let result = (library.rbd_aio_get_return_value)(completion);
            (library.rbd_aio_release)(completion);
            (slot, result)
        };
        self.slots[slot].completion = None;
        Some((slot, check(result.try_into().unwrap_or(c_int::MAX))))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // Only a completion says that librbd has done with a buffer.
        while self.slots.iter().any(|slot| slot.completion.is_some()) {
            if self.aio_finished().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
        }
        // SAFETY: the image is open, has nothing in flight, and is not used again.
        unsafe { (self.library.rbd_close)(self.handle) };
    }
}
