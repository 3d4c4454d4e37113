//! Which generated file a declaration belongs in.

/// The first topic with a word in the lower-cased name, less its underscores, wins.
const TOPICS: &[(&str, &[&str])] = &[
    (
        "diagnostics",
        &[
            "cudaerror",
            "curesult",
            "geterror",
            "culogs",
            "culoglevel",
            "culogiter",
            "coredump",
            "profiler",
        ],
    ),
    ("checkpoint", &["checkpoint", "processstate"]),
    ("interop", &["graphics", "external", "nvsci", "cig", "cugl"]),
    ("fabric", &["multicast", "clique", "logicalendpoint", "fabric"]),
    ("green_context", &["greenctx", "resourceabi", "devresource", "devsm", "devworkqueue"]),
    ("graph", &["graph", "node", "userobject"]),
    ("tensor_map", &["tensormap"]),
    ("copy", &["memcpy", "memset", "decompress", "offset3d", "extent3d"]),
    ("texture", &["tex", "surf", "array", "resource", "cutr", "addressmode", "filtermode"]),
    ("pool", &["pool", "allocasync", "freeasync"]),
    ("stream", &["stream", "event", "hostfn", "memop"]),
    ("launch", &["launch", "func", "occupancy", "param", "cluster", "accesspolicy"]),
    ("library", &["library", "module", "kernel", "link", "jit"]),
    ("context", &["ctx", "context", "limit", "affinity"]),
    ("memory", &["mem", "pointer", "ipc", "deviceptr"]),
    ("device", &["dev", "compute", "uuid"]),
];

pub fn of(name: &str) -> &'static str {
    let name = name.to_lowercase().replace('_', "");
    TOPICS
        .iter()
        .find(|(_, words)| words.iter().any(|word| name.contains(word)))
        .map_or("general", |(topic, _)| topic)
}
