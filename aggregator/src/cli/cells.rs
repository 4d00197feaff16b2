//! Lays out the tables that commands print.

use crate::output::printable;

/// One row of a table, with each cell's heading.
pub type Cells<const N: usize> = [(&'static str, String); N];

/// Columns as wide as their cells. Those that are empty in every row are left out.
pub fn table<const N: usize>(rows: impl Iterator<Item = Cells<N>>) -> String {
    let mut header = [""; N];
    let rows = rows.inspect(|row| header = row.each_ref().map(|&(heading, _)| heading));
    let rows: Vec<[String; N]> = rows.map(|row| row.map(|(_, cell)| printable(&cell))).collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<(usize, usize)> = (0..N)
        .filter_map(|at| Some((at, widest(at).filter(|&width| width > 0)?.max(header[at].len()))))
        .collect();
    let line = |row: &[String; N]| {
        let cells = widths.iter().map(|&(at, width)| format!("{:width$}  ", row[at]));
        cells.collect::<String>().trim_end().to_string()
    };
    let lines: Vec<String> = [header.map(String::from)].iter().chain(&rows).map(line).collect();
    lines.join("\n")
}

pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn loss_cell(loss: Option<f64>) -> String {
    cell(loss.map(|loss| format!("{loss:.4}")))
}

pub fn percent_cell(share: Option<f64>) -> String {
    cell(share.map(|share| format!("{:.1}%", share * 100.0)))
}
