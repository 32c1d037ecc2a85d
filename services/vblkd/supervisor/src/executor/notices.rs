//! What the router says. The core gets what concerns the life of a node, and the rest is plumbing:
//! writers, classifiers, memory for drivers, and questions about clients.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use serde_json::json;
use vblk_config::{Kind, Remote, Target};
use vblk_os::socket;
use vblk_protocol::{Notice, Order};
use vblk_supervisor_core::{Death, Event, Generation, NodeId, RouterEvent};

use super::disk::loopback::Policy;
use super::router::Router;
use super::{Executor, Node, threads};

impl Executor {
    /// Calls the router of this generation, if that is the present one, and sees whether it is over.
    pub(super) fn with_router(&mut self, generation: Generation, call: impl FnOnce(&mut Router)) {
        self.router
            .iter_mut()
            .filter(|router| router.generation == generation)
            .zip([call])
            .for_each(|(it, call)| call(it));
        let Some(router) = self.router.take_if(|router| router.is_over()) else { return };
        let death = router
            .death
            .unwrap_or(Death { how: "it is stuck in the kernel".into(), crashed: false });
        let is_at_fault = death.crashed || router.has_hung;
        let blamed = is_at_fault.then(|| self.surroundings.keeper.router_crashed()).flatten();
        let mut busy = Vec::new();
        for (node, handles) in &mut self.nodes {
            if let Node::Disk(disk) = handles {
                disk.router_has_ended();
                busy.extend(disk.has_clients().then_some(*node));
            }
        }
        self.events.push_back(Event::Router(
            router.generation,
            RouterEvent::Exited { death, busy, blamed },
        ));
    }

    pub(super) fn router_hung(&mut self, generation: Generation) {
        self.events.push_back(Event::Router(generation, RouterEvent::Hung));
        self.with_router(generation, |router| router.has_hung = true);
    }

    /// `None` says that a worker's link has ended.
    pub(super) fn hear_router(
        &mut self,
        generation: Generation,
        notice: Option<(Notice, Vec<OwnedFd>)>,
    ) {
        let is_present = self.router.as_ref().is_some_and(|router| router.generation == generation);
        match notice {
            None => self.with_router(generation, |router| {
                router.open_links -= 1;
                router.kill();
            }),
            Some((notice, handles)) if is_present => {
                self.take_notice(generation, notice, handles);
            }
            Some((Notice::Writer { node, writer }, _)) => self
                .disk(node)
                .into_iter()
                .zip([writer])
                .for_each(|((it, _), writer)| it.claim.hear_from_dead_router(writer)),
            Some(_) => {}
        }
    }

    fn take_notice(
        &mut self,
        generation: Generation,
        notice: Notice,
        handles: Vec<OwnedFd>,
    ) -> Option<()> {
        match notice {
            Notice::Writer { node, writer } => {
                // Then it is we who have hung up, and a VM keeps its claim for the next run.
                let is_stopping = self.core.is_stopping();
                let (disk, _) = self.disk(node)?;
                disk.claim.set_writer(writer);
                if !is_stopping {
                    disk.save_claim();
                }
            }
            Notice::Evicted { node } => self.disk(node)?.0.claim.eviction_is_done(),
            Notice::Classified { node, serial, result } => {
                let event = self.disk(node)?.0.classified(serial, result);
                self.events.extend(event);
            }
            Notice::Region { node, seat, region, range } => {
                self.process(node)?.lend(seat, region, range, handles)
            }
            Notice::Identify { node, question, here, peer } => {
                self.identify(generation, node, question, [here, peer])?
            }
            notice => {
                if let Notice::Closed { node, .. } = notice {
                    self.log_usage(node);
                }
                self.events.push_back(Event::Router(generation, RouterEvent::Notice(notice)));
            }
        }
        Some(())
    }

    pub(super) fn send_classifier(&mut self, node: NodeId) {
        if let Some((disk, Some(router))) = self.disk(node) {
            disk.send_classifier(router);
        }
    }

    /// A disk's counts end with it, and whoever bills by them needs the last ones.
    fn log_usage(&self, node: NodeId) -> Option<()> {
        let usage = self.counters.1.usage(node, self.core.counted_since(node)?);
        let title = self.core.graph().spec(node).title();
        let was_used = usage.tallies().iter().any(|tally| tally.requests > 0);
        was_used.then(|| log::info!("{title} has closed, with the usage {}", json!(usage)))
    }

    /// The router sees no other process, so it asks whose each loopback connection is.
    fn identify(
        &self,
        router: Generation,
        node: NodeId,
        question: u64,
        [here, peer]: [SocketAddr; 2],
    ) -> Option<()> {
        let (disk, graph) = (self.nodes.get(&node)?.disk()?, self.core.graph());
        let is_ceph = |node: &NodeId| {
            matches!(
                graph.spec(*node).kind,
                Kind::Remote(Remote { target: Target::Rbd { .. }, .. })
            )
        };
        let pid = |node: &NodeId| {
            if let Node::Process(it) = self.nodes.get(node)? { it.pid() } else { None }
        };
        let ceph: Vec<_> = graph.all().filter(is_ceph).collect();
        let policy = Policy {
            own_user_only: disk.config().own_user_only,
            ceph_drivers: (!ceph.is_empty()).then(|| ceph.iter().filter_map(pid).collect()),
        };
        let (handle, worker) = (self.handle(), disk.worker?);
        threads::run(move || {
            let order = Order::Identified {
                node,
                question,
                answer: policy.judge(socket::local_peer(here, peer)),
            };
            handle.call(move |it| {
                it.with_router(router, |router| router.tell(worker, order, Vec::new()))
            });
        });
        Some(())
    }
}
