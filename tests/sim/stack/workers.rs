//! The router's workers. The first is [`Stack::router`], which has the devices and collects all
//! completions. Any other borrows the devices for each call, and takes its orders late.

use std::collections::VecDeque;

use vblk_protocol::Order;
use vblk_router::{Edge, Router};

use super::Stack;
use crate::device::Devices;

pub struct OtherWorker {
    router: Router<Devices>,
    orders: VecDeque<Order>,
}

impl Stack {
    pub fn worker_count(&self) -> usize {
        1 + self.other_workers.len()
    }

    /// Follows the making of the first worker's router.
    pub fn make_workers(&mut self, count: usize) {
        let new = |_| {
            let mut router = Router::new(Devices::default());
            router.lease_capacity = self.lease_capacity;
            router.peers = self.router.peers.clone();
            OtherWorker { router, orders: VecDeque::new() }
        };
        self.other_workers = (1..count).map(new).collect();
    }

    pub fn on_worker<T>(
        &mut self,
        worker: usize,
        call: impl FnOnce(&mut Router<Devices>) -> T,
    ) -> T {
        let Some(index) = worker.checked_sub(1) else { return call(&mut self.router) };
        let (first, other) = (&mut self.router, &mut self.other_workers[index].router);
        std::mem::swap(&mut first.files, &mut other.files);
        other.files.worker = worker;
        let result = call(other);
        other.files.worker = 0;
        std::mem::swap(&mut first.files, &mut other.files);
        first.completions.append(&mut other.completions);
        result
    }

    pub fn on_each_worker(&mut self, mut call: impl FnMut(&mut Router<Devices>)) {
        (0..self.worker_count()).for_each(|worker| self.on_worker(worker, &mut call));
    }

    pub fn routers(&self) -> impl Iterator<Item = &Router<Devices>> {
        [&self.router].into_iter().chain(self.other_workers.iter().map(|it| &it.router))
    }

    /// The worker that a disk on this edge would have.
    pub fn worker_at(&self, edge: &Edge) -> usize {
        let Some(supervisor) = self.supervisor.as_ref().filter(|_| self.worker_count() > 1) else {
            return 0;
        };
        let graph = supervisor.graph();
        let export = vblk_supervisor_core::Edge { node: edge.node, export: edge.export.into() };
        let user = graph.all_users(edge.node).find(|it| graph.spec(*it).on.contains(&export));
        supervisor.workers_of(user.unwrap_or(edge.node))[0]
    }

    pub(super) fn tell_worker(&mut self, worker: usize, order: Order) {
        if let Order::Fail { node } = order {
            self.check_failure_has_a_cause(node);
        }
        match worker.checked_sub(1) {
            None => self.obey(worker, order),
            Some(index) => self.other_workers[index].orders.push_back(order),
        }
    }

    /// Returns whether the worker had any.
    pub fn take_orders(&mut self, worker: usize) -> bool {
        let Some(index) = worker.checked_sub(1) else { return false };
        let orders = std::mem::take(&mut self.other_workers[index].orders);
        let any = !orders.is_empty();
        orders.into_iter().for_each(|order| self.obey(worker, order));
        any
    }

    /// Publishes what a function has said, and rings the doorbells that it asks for.
    pub(super) fn publish(&mut self, process: usize) {
        let process = &mut self.processes[process];
        let Some(runner) = process.runner.as_mut().filter(|_| !process.is_frozen) else { return };
        runner.publish_rings(|ring| match process.workers[ring].checked_sub(1) {
            None => self.router.rung(process.id),
            Some(index) => self.other_workers[index].router.rung(process.id),
        });
    }
}
