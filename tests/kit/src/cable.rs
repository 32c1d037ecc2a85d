//! A TCP link on loopback that a test can cut. As on a real network, nothing is closed by a cut, and
//! what was sent meanwhile arrives when it is mended.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

/// Changes what the server has sent, and says whether the connection goes on.
pub type Tamper = fn(&mut Vec<u8>) -> bool;

#[derive(Default)]
struct State {
    is_cut: bool,
    is_gone: bool,
    /// For the next long reply.
    tamper: Option<Tamper>,
    to_server: usize,
    to_client: usize,
}

pub struct Cable {
    /// Where clients connect.
    pub address: SocketAddr,
    state: Arc<(Mutex<State>, Condvar)>,
}

fn carry(
    mut from: &TcpStream,
    mut to: &TcpStream,
    is_reply: bool,
    state: &(Mutex<State>, Condvar),
) {
    let mut buffer = vec![0; 256 << 10];
    loop {
        let len = from.read(&mut buffer).unwrap_or(0);
        let mut bytes = buffer[..len].to_vec();
        let mut state = state.1.wait_while(state.0.lock().unwrap(), |it| it.is_cut).unwrap();
        *(if is_reply { &mut state.to_client } else { &mut state.to_server }) += len;
        let tamper = state.tamper.take_if(|_| is_reply && len > 4096);
        drop(state);
        let goes_on = len > 0 && tamper.is_none_or(|tamper| tamper(&mut bytes));
        if to.write_all(&bytes).is_err() || !goes_on {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
    }
}

impl Cable {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cable = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = cable.state.clone();
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.0.lock().unwrap().is_gone)
            {
                let (state, Ok(server)) = (state.clone(), TcpStream::connect(server)) else {
                    continue;
                };
                [&client, &server].iter().for_each(|end| end.set_nodelay(true).unwrap());
                thread::spawn(move || {
                    thread::scope(|scope| {
                        scope.spawn(|| carry(&client, &server, false, &state));
                        carry(&server, &client, true, &state);
                    });
                });
            }
        });
        cable
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.state.0.lock().unwrap().is_cut = is_cut;
        self.state.1.notify_all();
    }

    pub fn tamper(&self, tamper: Tamper) {
        self.state.0.lock().unwrap().tamper = Some(tamper);
    }

    /// How many bytes have gone to the server, and how many back.
    pub fn traffic(&self) -> [usize; 2] {
        let state = self.state.0.lock().unwrap();
        [state.to_server, state.to_client]
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.state.0.lock().unwrap().is_gone = true;
        self.set_cut(false);
        let _ = TcpStream::connect(self.address);
    }
}
