//! The terms on which this node joins the others.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::Context;
use covey_helper::Credentials;
use reqwest::{Certificate, Url};

pub struct Membership {
    /// Where the other nodes reach this one.
    pub url: String,
    /// How long this node may be silent before the others take its work.
    pub lease: Duration,
    /// Those to trust for the other nodes' certificates, in place of the system's.
    pub authorities: Option<Vec<Certificate>>,
    /// For the tasks that have a remote helper.
    pub helpers: Credentials,
}

impl Membership {
    /// The URL of a node that listens on `address`. For an address such as 0.0.0.0, it has the one
    /// from which this machine reaches the database.
    pub fn own_url(mut address: SocketAddr, database_url: Option<&str>) -> anyhow::Result<String> {
        if let Some(url) = database_url.filter(|_| address.ip().is_unspecified()) {
            let outward = || -> anyhow::Result<_> {
                // Connecting a UDP socket sends nothing.
                let socket = UdpSocket::bind((address.ip(), 0))?;
                socket.connect(&*Url::parse(url)?.socket_addrs(|| Some(5432))?)?;
                Ok(socket.local_addr()?.ip().to_canonical())
            };
            let ip =
                outward().context("cannot work out this node's address; set --advertise-url")?;
            address.set_ip(ip);
        }
        Ok(format!("http://{address}"))
    }
}
