//! A graph as a Graphviz picture.

use std::collections::HashMap;
use std::sync::Arc;

use super::inspect::kind_of;
use super::{Graph, GraphGuard, KernelNode, Node, NodeKind};
use crate::op::Resources;
use crate::{ErrorKind, Result};

impl Graph {
    /// Describes the graph in Graphviz's DOT language, for `dot -Tsvg`. Conditional bodies appear
    /// as boxes.
    #[doc(alias = "cuGraphDebugDotPrint")]
    pub fn to_dot(&self) -> Result<String> {
        let style = "node [shape=box, style=rounded, fontname=Helvetica]";
        let mut lines = vec!["digraph {".to_owned(), style.to_owned()];
        self.draw(&self.lock()?, "n", &mut lines)?;
        Ok(lines.join("\n") + "\n}\n")
    }

    /// Appends the graph to `lines` and returns its node count. Nodes are named by `prefix` and
    /// position, so that the text does not depend on addresses.
    fn draw(&self, guard: &GraphGuard<'_>, prefix: &str, lines: &mut Vec<String>) -> Result<usize> {
        let nodes = self.read_nodes(guard)?;
        let positions: HashMap<Node, usize> = nodes.iter().copied().zip(0..).collect();
        for (position, &node) in nodes.iter().enumerate() {
            let name = format!("{prefix}{position}");
            lines.push(format!("{name} [label={}]", quoted(&self.label(guard, node)?)));
            let bodies = guard.state.bodies.get(&node).into_iter().flatten();
            for (index, &subgraph) in bodies.enumerate() {
                let inner = format!("{name}_{index}_");
                lines.push(format!("subgraph cluster_{inner} {{"));
                lines.push(format!("label=\"body {index}\"\nfontname=Helvetica"));
                let count = self.handle_to(subgraph).draw(guard, &inner, lines)?;
                lines.push("}".to_owned());
                lines.extend((count > 0).then(|| format!("{name} -> {inner}0 [style=dashed]")));
            }
        }
        for edge in self.read_edges(guard, &nodes)? {
            let (earlier, later) = (positions[&edge.earlier], positions[&edge.later]);
            lines.push(format!("{prefix}{earlier} -> {prefix}{later}"));
        }
        Ok(nodes.len())
    }

    /// The lines of text in a node's box.
    fn label(&self, guard: &GraphGuard<'_>, node: Node) -> Result<Vec<String>> {
        let kind = kind_of(guard, node.as_raw())?;
        let first_size = |own: &Arc<Resources>| own.accesses().next().map(|access| access.bytes());
        let bytes = self.resources.lock().nodes.get(&node.key()).and_then(first_size);
        Ok(match (kind, bytes) {
            (NodeKind::Kernel, _) => match self.read_kernel(guard, node) {
                Ok(KernelNode { name, config, .. }) => {
                    vec![name, format!("{} x {}", config.grid(), config.block())]
                }
                Err(error) if error.kind() == ErrorKind::DriverTooOld => vec!["Kernel".to_owned()],
                Err(error) => return Err(error),
            },
            (NodeKind::Copy | NodeKind::Fill | NodeKind::Other, Some(bytes)) => {
                vec![format!("{kind:?}"), format!("{bytes} bytes")]
            }
            _ => vec![format!("{kind:?}")],
        })
    }
}

/// Joins `lines` into one DOT string. No character of theirs can act as an escape, an entity or a
/// closing quote.
fn quoted(lines: &[String]) -> String {
    let visible = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
    let plain = |line: &String| {
        let line: String = line.chars().map(visible).collect();
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.iter().map(plain).collect::<Vec<_>>().join("\\n"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_stays_text() {
        let lines = ["a\"] b -> c [x=\"\\".to_owned(), "\\N &lt; <b>\n\x1b".to_owned()];
        assert_eq!(super::quoted(&lines), r#""a\"] b -> c [x=\"\\\n\\N &amp;lt; <b>��""#);
    }
}
