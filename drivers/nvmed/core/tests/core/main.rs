//! The driver against a model of a controller.

mod commands;
mod faults;
mod model;
mod partitions;
mod service;

use std::time::Duration;

use vblk_nvmed_core::{Controller, Error, Queue, Request, Run, Volume, stop};
use vblk_ring::{Op, Status};

use commands::Media;
use model::{DATA, Model, Shape};

const MIB: usize = 1 << 20;
const TICK: Duration = Duration::from_millis(50);

/// One namespace of 4 MiB, in 512-byte blocks.
fn drive(shape: Shape) -> Model {
    Model::new(shape, [(1, Media::new(4 * MIB, 9))])
}

fn open(model: &Model, queues: usize) -> Result<Controller<&Model>, Error> {
    Controller::open(model, stop(model, model, || ())?, queues)
}

fn run(at: usize, len: usize) -> Run {
    Run { address: (DATA + at) as u64, len: len as u64 }
}

/// What the daemon's threads do, in turns.
struct Rig<'a> {
    model: &'a Model,
    controller: &'a Controller<&'a Model>,
    queues: Vec<Queue<'a, &'a Model>>,
    volume: Volume,
    submitted: u64,
    answers: Vec<(u64, Status)>,
}

/// Runs a test on the first namespace, with up to two queues.
fn with_rig<T>(model: &Model, test: impl FnOnce(&mut Rig) -> T) -> T {
    let controller = &open(model, 2).unwrap();
    let namespace = controller.namespace(controller.namespace_ids().unwrap()[0]).unwrap().unwrap();
    controller.claim(namespace).unwrap();
    let (queues, volume) = (controller.take_queues(), Volume::whole(namespace));
    test(&mut Rig { model, controller, queues, volume, submitted: 0, answers: Vec::new() })
}

impl Rig<'_> {
    /// Requests go to the queues in turn.
    fn submit(&mut self, op: Op, offset: usize, len: usize, runs: &[Run]) {
        let (tag, volume) = (self.submitted, &self.volume);
        let request = Request { tag, op, volume, offset: offset as u64, len: len as u64 };
        let queue = usize::try_from(tag).unwrap() % self.queues.len();
        let status = self.queues[queue].submit(request, runs.iter().copied());
        self.answers.extend(status.map(|status| (tag, status)));
        self.submitted += 1;
    }

    fn turn(&mut self) -> Result<(), Error> {
        for queue in &mut self.queues {
            queue.turn(self.model.time.get(), |tag, status| self.answers.push((tag, status)));
        }
        while self.controller.look_after()? {}
        Ok(())
    }

    /// Waits for every request, each of which must be answered once. Gives the statuses in order.
    fn finish(&mut self) -> Result<Vec<Status>, Error> {
        let deadline = self.model.time.get() + Duration::from_secs(600);
        while (self.answers.len() as u64) < self.submitted {
            assert!(self.model.time.get() < deadline, "a request is never answered");
            self.turn()?;
            self.model.run_for(TICK);
        }
        self.answers.sort_by_key(|answer| answer.0);
        assert!(self.answers.iter().map(|answer| answer.0).eq(0..self.submitted));
        self.submitted = 0;
        Ok(self.answers.drain(..).map(|answer| answer.1).collect())
    }

    fn once(&mut self, op: Op, offset: usize, len: usize) -> Result<Status, Error> {
        let runs = [run(0, len)];
        self.submit(op, offset, len, if op.has_data() { &runs } else { &[] });
        Ok(self.finish()?[0])
    }

    fn opcodes(&self) -> Vec<u8> {
        self.model.state().io.iter().map(|(_, entry)| entry.opcode()).collect()
    }
}
