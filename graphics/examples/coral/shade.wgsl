// Draws the second chemical as a lit relief, with two pixels for each cell's width.

override WIDTH: u32;
override HEIGHT: u32;
@group(0) @binding(0) var<storage, read> cells: array<vec2f>;

@vertex
fn cover_all(@builtin(vertex_index) corner: u32) -> @builtin(position) vec4f {
    return vec4f(f32(corner / 2) * 4 - 1, f32(corner % 2) * 4 - 1, 0, 1);
}

fn cell(at: vec2u) -> f32 {
    return cells[at.y % HEIGHT * WIDTH + at.x % WIDTH].y;
}

fn level(pixel: vec2f) -> f32 {
    let at = vec2u(pixel / 2);
    let part = fract(pixel / 2);
    let above = mix(cell(at), cell(at + vec2u(1, 0)), part.x);
    return mix(above, mix(cell(at + vec2u(0, 1)), cell(at + vec2u(1, 1)), part.x), part.y);
}

@fragment
fn shade(@builtin(position) pixel: vec4f) -> @location(0) vec4f {
    let own = level(pixel.xy);
    let light = 1 + 3 * (level(pixel.xy + 1) - own);
    let color = mix(vec3f(0.05, 0.16, 0.28), vec3f(0.98, 0.55, 0.42), smoothstep(0.08, 0.3, own));
    // Few shades keep the picture's file small.
    return vec4f(round(color * light * 15) / 15, 1);
}
