//! Takes a disk's classifier from the supervisor.

use std::io;

use vblk_os::shm;
use vblk_protocol::{Notice, Program};
use vblk_router::Classifier;

use super::Worker;
use super::orders::Handles;

fn open(program: &Program, handles: &mut Handles) -> io::Result<Classifier> {
    let mut next = |len| {
        let memory = shm::map(handles.next()?)?;
        memory.get(0, len).ok_or_else(|| io::Error::other("its memory is too short"))
    };
    let mut object = vec![0; program.len];
    next(program.len)?.read(0, &mut object);
    let classifier = Classifier::load(&object).map_err(io::Error::other)?;
    let maps =
        classifier.maps().iter().map(|map| Ok(next(map.words * size_of::<u64>())?.into_words()));
    let maps = maps.collect::<io::Result<_>>()?;
    Ok(classifier.with_maps(maps))
}

impl Worker {
    /// Fails only for a lack of handles or memory, and has then changed nothing.
    pub(super) fn classify(
        &mut self,
        node: usize,
        serial: u64,
        program: Option<Program>,
        mut handles: Handles,
    ) -> io::Result<()> {
        if self.classifiers.get(&node) == Some(&serial) {
            return Ok(());
        }
        let router = &mut self.core.router;
        let mut result = Ok(());
        match program {
            None => router.set_classifier(node, None),
            Some(program) if program.is_stopped => router.stop_classifier(node),
            Some(program) => match open(&program, &mut handles) {
                Ok(classifier) => router.set_classifier(node, Some(classifier)),
                Err(error) if handles.are_lost() || vblk_os::is_shortage(&error) => {
                    return Err(error);
                }
                Err(error) => {
                    router.stop_classifier(node);
                    result = Err(format!("its start: {error}"));
                }
            },
        }
        self.classifiers.insert(node, serial);
        self.core.notices.push(Notice::Classified { node, serial, result });
        Ok(())
    }
}
