//! The striping function: chunks go to the members in turn, with no redundancy.
//!
//! It is called for the first touch of a chunk, and for flushes, discards and errors. What must
//! stay true:
//! - a member's place comes from its header, never from the order of `on` (`assemble.rs`);
//! - a request that goes to several members is answered after all of them, with any failure.

#![forbid(unsafe_code)]

mod ahead;
mod assemble;
mod format;
mod kind;
mod layout;

use std::cell::{Cell, RefCell};

use anyhow::ensure;
use vblk_function::control::{Making, Update, Updated};
use vblk_function::{
    Call, Context, Extent, Function, Health, Legs, Lock, Offer, Op, Reply, Start, Status,
};

use ahead::Ahead;
use assemble::Assembly;
use format::MAX_MEMBERS;
use layout::Layout;

pub use kind::{KIND, Settings};

pub struct Stripe {
    cx: Context,
    /// For finding the headers again, when it grows and when it stops.
    start: RefCell<Start>,
    /// Held while the headers are read and written.
    headers: Lock,
    /// Only its number of rows changes, and that only rises.
    layout: Cell<Layout>,
    /// The child at each position.
    children: Vec<u8>,
    /// For reads, then for writes, as the router leases them apart.
    ahead: RefCell<[Ahead; 2]>,
}

impl Function for Stripe {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        // The keep's first byte says that an earlier process of this stack has opened.
        let mut has_opened = [0];
        cx.keep().read(0, &mut has_opened);
        let Assembly { layout, children, geometry } =
            assemble::open(&cx, &start, settings, has_opened == [0]).await?;
        cx.keep().write(0, &[1]);
        let made = format!("a stripe with chunks of {}K", layout.chunk_size >> 10);
        let offer = Offer {
            exports: vec![Ok(geometry)],
            boundary: layout.chunk_size,
            size: geometry.size,
            made: geometry.fresh.then_some(made).into_iter().collect(),
        };
        let stripe = Self {
            start: RefCell::new(Start { making: Making::Never, ..start }),
            headers: Lock::new(&cx),
            layout: Cell::new(layout),
            children,
            ahead: RefCell::new(ahead_in(layout)),
            cx,
        };
        Ok((stripe, offer))
    }

    async fn serve(&self, call: &Call) -> Reply {
        match (call.op, call.outcome) {
            (_, Some(outcome)) => Reply::Done(outcome.status()),
            (Op::Flush | Op::Discard | Op::Unmap, None) => Reply::Done(self.spread(call).await),
            (op, None) => {
                self.lease_around(call.extent.offset, op.writes());
                Reply::Route(self.legs(call.extent.offset))
            }
        }
    }

    /// Grows as a successor would: the headers have the new size before it is served.
    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        let _held = self.headers.take().await;
        let mut start = self.start.borrow().clone();
        start.children = update.children.unwrap_or(start.children);
        self.cx.recover_from(Health::Degraded);
        let settings = settings.unwrap_or(Settings { chunk_size: None });
        let Assembly { layout, children, geometry } =
            assemble::open(&self.cx, &start, settings, false).await?;
        ensure!(
            children == self.children && layout.rows >= self.layout.get().rows,
            "its members no longer have the headers that it opened with"
        );
        self.start.replace(start);
        self.layout.set(layout);
        self.ahead.replace(ahead_in(layout));
        Ok(Updated::of(geometry))
    }

    async fn stop(&self) -> anyhow::Result<()> {
        let _held = self.headers.take().await;
        let start = self.start.borrow().clone();
        assemble::open(&self.cx, &start, Settings { chunk_size: None }, true).await.map(drop)
    }
}

fn ahead_in(layout: Layout) -> [Ahead; 2] {
    [(); 2].map(|()| Ahead::new(layout.chunks()))
}

impl Stripe {
    fn legs(&self, offset: u64) -> Legs {
        let (position, offset) = self.layout.get().locate(offset);
        Legs::one(self.children[usize::try_from(position).expect("one of 16")], offset)
    }

    fn lease_around(&self, offset: u64, writes: bool) {
        let len = self.layout.get().chunk_size;
        for chunk in self.ahead.borrow_mut()[usize::from(writes)].on_miss(offset / len) {
            let extent = Extent { export: 0, offset: chunk * len, len };
            match writes {
                true => self.cx.lease_writes(extent, self.legs(extent.offset)),
                false => self.cx.lease_reads(extent, self.legs(extent.offset)),
            }
        }
    }

    /// Sends each member its share of a request without data, however many chunks that covers.
    /// A route would not do: it has four legs at most, all of one length.
    async fn spread(&self, call: &Call) -> Status {
        let mut tickets = [const { None }; MAX_MEMBERS];
        for ((position, &child), ticket) in (0..).zip(&self.children).zip(&mut tickets) {
            let share = self.layout.get().share(position, call.extent.offset..call.extent.end());
            if call.op == Op::Flush || !share.is_empty() {
                let len = share.end - share.start;
                *ticket = Some(call.request(call.op, child, share.start, len));
            }
        }
        let mut worst = Status::Ok;
        for ticket in tickets.into_iter().flatten() {
            // A lack of space is waited out and tried again, which must not hide another error.
            if let Err(status) = ticket.await
                && (worst == Status::Ok || worst.is_out_of_space())
            {
                worst = status;
            }
        }
        worst
    }
}
