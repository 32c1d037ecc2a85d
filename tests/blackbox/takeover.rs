//! The router's death or hang is a pause for every client.
