//! The caching function: keeps recent data in memory, and writes through.
//!
//! It grants no leases, as it has to see every request. What must stay true:
//! - a write is answered only after the child has answered it, so a kill loses nothing;
//! - a range is forgotten before it is changed, and stays so while that change is below;
//! - only a request that succeeded, and that met no change below, is cached (`flights.rs`).

#![forbid(unsafe_code)]

mod flights;
mod kind;
mod pages;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Context as _;
use vblk_function::control::{Update, Updated};
use vblk_function::{
    Call, Context, Function, Geometry, Health, Legs, Offer, Op, Reply, Signal, Start, Status,
};

pub use kind::{KIND, Settings};

use flights::Flights;
use pages::Pages;

/// How long after a read the hit rate is reported.
const REPORT_DELAY: Duration = Duration::from_secs(1);

pub struct Cache {
    cx: Context,
    geometry: Cell<Geometry>,
    /// How many bytes `pages` was asked to hold.
    capacity: Cell<u64>,
    pages: RefCell<Pages>,
    flights: RefCell<Flights>,
    reads: Cell<u64>,
    hits: Cell<u64>,
    was_read: Signal,
}

impl Function for Cache {
    type Settings = Settings;

    async fn open(cx: Context, start: Start, settings: Settings) -> anyhow::Result<(Self, Offer)> {
        let (_, child) = start.only_child()?;
        // The router turns zeroing into writes for us, and those give no space back.
        let geometry = Geometry { unmaps: false, ..child };
        let cache = Self {
            geometry: Cell::new(geometry),
            capacity: Cell::new(settings.size),
            pages: RefCell::new(reserve(settings.size)?),
            flights: RefCell::new(Flights::new()),
            reads: Cell::new(0),
            hits: Cell::new(0),
            was_read: Signal::new(&cx),
            cx,
        };
        Ok((cache, Offer::of(geometry)))
    }

    async fn serve(&self, call: &Call) -> Reply {
        match (call.op, call.outcome) {
            // Of what is routed, only a flush comes back, and only if it has failed.
            (_, Some(outcome)) => {
                self.forget_all();
                Reply::Done(outcome.status())
            }
            (Op::Read, None) => self.read(call).await.into(),
            (op, None) if op.writes() => self.change(call).await.into(),
            (_, None) => Reply::Route(Legs::one(0, call.extent.offset)),
        }
    }

    async fn update(&self, settings: Option<Settings>, update: Update) -> anyhow::Result<Updated> {
        let child = update.only_child()?;
        // A page's place depends on the capacity, so a cache of another size starts empty.
        if let Some(Settings { size }) = settings.filter(|it| it.size != self.capacity.get()) {
            self.pages.replace(reserve(size)?);
            self.capacity.set(size);
        }
        if let Some((_, child)) = child {
            self.geometry.set(Geometry { size: child.size, ..self.geometry.get() });
        }
        Ok(Updated::of(self.geometry.get()))
    }

    /// Sleeps on a timer only after a read, so that an idle cache never wakes.
    async fn background(&self) {
        let mut reads = 0;
        loop {
            self.was_read.until(|| self.reads.get() != reads).await;
            self.cx.sleep(REPORT_DELAY).await;
            reads = self.reads.get();
            let percent = u128::from(self.hits.get()) * 100 / u128::from(reads);
            self.cx.set_health(Health::Ok, format!("{percent}% hits in {reads} reads"));
        }
    }
}

impl Cache {
    async fn read(&self, call: &Call) -> Result<(), Status> {
        let (offset, mut is_hit) = (call.extent.offset, false);
        call.transform(|_, to| is_hit = self.pages.borrow_mut().read(offset, to));
        self.reads.update(|reads| reads + 1);
        self.hits.update(|hits| hits + u64::from(is_hit));
        self.was_read.notify();
        if !is_hit {
            let is_current = self.send(call).await?;
            call.transform(|from, to| {
                to.copy_from_slice(from);
                if is_current {
                    self.pages.borrow_mut().fill(offset, from);
                }
            });
        }
        Ok(())
    }

    async fn change(&self, call: &Call) -> Result<(), Status> {
        let offset = call.extent.offset;
        let len = call.extent.len.try_into().map_err(|_| Status::Invalid)?;
        self.pages.borrow_mut().forget(offset, len);
        if call.op != Op::Write {
            return self.send(call).await.map(drop);
        }
        call.transform(|from, to| to.copy_from_slice(from));
        if self.send(call).await? {
            call.transform(|from, _| {
                // Zeroing arrives as such writes, and a large one would push out all else.
                if !is_zeros(from) {
                    self.pages.borrow_mut().fill(offset, from);
                }
            });
        }
        Ok(())
    }

    /// Sends a request to the child. Returns whether its data may be cached, until the next `await`.
    async fn send(&self, call: &Call) -> Result<bool, Status> {
        let flight = self.flights.borrow_mut().begin(call.extent, call.op.writes());
        let status = call.send(Legs::one(0, call.extent.offset)).await.status();
        let is_current = self.flights.borrow_mut().end(flight);
        if status == Status::Io {
            self.forget_all();
        }
        status.result().map(|()| is_current)
    }

    /// A child that fails may have lost writes that it had acknowledged. Serving those from
    /// here would hide the loss, from a mirror above too.
    fn forget_all(&self) {
        self.pages.borrow_mut().forget_all();
        self.flights.borrow_mut().distrust_all();
    }
}

fn reserve(size: u64) -> anyhow::Result<Pages> {
    Pages::new(size).with_context(|| format!("{size} bytes of memory cannot be had"))
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(512).all(|sector| sector == [0; 512])
}
