//! The picture of copy speed by size.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::measure::Row;

const LINES: [(&str, &str, RGBColor); 3] = [
    ("pinned", "pinned memory", RGBColor(140, 140, 140)),
    ("cudrive", "plain slice, cudrive", RGBColor(0, 114, 178)),
    ("raw", "plain slice, driver", RGBColor(213, 94, 0)),
];

/// Such as `64k`, as in the rows' names.
pub fn size_name(bytes: usize) -> String {
    let power = (bytes.ilog2() / 10).min(3);
    format!("{}{}", bytes >> (10 * power), ["b", "k", "m", "g"][power as usize])
}

/// Each panel has a title, and rows by their size in bytes.
pub fn draw(path: &Path, panels: [(&str, Vec<(usize, &Row)>); 2]) -> Result<()> {
    let page = SVGBackend::new(path, (900, 360)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, (title, rows)) in page.split_evenly((1, 2)).iter().zip(panels) {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(50)
            .build_cartesian_2d(6u32..32, 0.0..60.0)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_label_formatter(&|power| size_name(1 << power))
            .y_label_formatter(&|speed| format!("{speed:.0}"))
            .label_style(("sans-serif", 14))
            .x_desc("bytes")
            .y_desc("GB/s")
            .draw()?;
        for (who, label, colour) in LINES {
            let point = |(bytes, row): &(usize, &Row)| {
                Some((bytes.ilog2(), *bytes as f64 / row.median(who)? / 1e3))
            };
            chart
                .draw_series(LineSeries::new(
                    rows.iter().filter_map(point),
                    colour.stroke_width(2),
                ))?
                .label(label)
                .legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2))
                });
        }
        chart
            .configure_series_labels()
            .label_font(("sans-serif", 14))
            .position(SeriesLabelPosition::UpperLeft)
            .draw()?;
    }
    Ok(page.present()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_draws_the_rows_that_were_measured() {
        let row = Row { name: String::new(), times: vec![("cudrive", Some([100.0; 3]))] };
        let path = std::env::temp_dir().join(format!("cudrive-plot-{}.svg", std::process::id()));
        draw(&path, [("Upload", vec![(1 << 20, &row), (1 << 22, &row)]), ("Download", vec![])])
            .unwrap();
        let picture = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        assert!(picture.contains("plain slice, cudrive") && picture.contains("1m"));
    }
}
