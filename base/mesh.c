#include "base/mesh.h"

const char *const mesh_axes_names[] = {"tp", "dp", "ep", "edp", NULL};
const MeshAxes mesh_named_axes[] = {AXES_TP, AXES_DP, AXES_EP, AXES_EDP};
const char *const collective_names[] = {"all_gather", "reduce_scatter", "all_reduce", "all_max", "all_to_all", NULL};

static bool has_axis(MeshAxes axes, MeshAxis axis) {
    return axes >> axis & 1;
}

bool mesh_is_valid(Mesh mesh) {
    int64_t ranks = 1;
    for (MeshAxis axis = 0; axis < MESH_AXIS_COUNT; axis++) {
        ranks *= mesh.sizes[axis];
        if (ranks < 1 || ranks > MOST_RANKS)
            return false;
    }
    return true;
}

int mesh_size(Mesh mesh, MeshAxes axes) {
    int size = 1;
    for (MeshAxis axis = 0; axis < MESH_AXIS_COUNT; axis++)
        size *= has_axis(axes, axis) ? mesh.sizes[axis] : 1;
    return size;
}

int mesh_index(Mesh mesh, MeshAxes axes, int rank) {
    int index = 0, stride = 1;
    for (MeshAxis axis = 0; axis < MESH_AXIS_COUNT; rank /= mesh.sizes[axis++])
        if (has_axis(axes, axis)) {
            index += rank % mesh.sizes[axis] * stride;
            stride *= mesh.sizes[axis];
        }
    return index;
}

int mesh_member(Mesh mesh, MeshAxes axes, int rank, int index) {
    int member = 0, stride = 1;
    for (MeshAxis axis = 0; axis < MESH_AXIS_COUNT; stride *= mesh.sizes[axis++]) {
        int size = mesh.sizes[axis];
        member += (has_axis(axes, axis) ? index : rank / stride) % size * stride;
        index /= has_axis(axes, axis) ? size : 1;
    }
    return member;
}

MeshAxes mesh_spanned(Mesh mesh, MeshAxes axes) {
    for (MeshAxis axis = 0; axis < MESH_AXIS_COUNT; axis++)
        if (mesh.sizes[axis] == 1)
            axes &= ~(1 << axis);
    return axes & AXES_EDP && mesh.sizes[MESH_EP] == 1 ? axes | AXES_DP : axes;
}

const char *mesh_take_name(MeshAxes *axes) {
    for (int i = 0; mesh_axes_names[i]; i++)
        if (!(mesh_named_axes[i] & ~*axes)) {
            *axes &= ~mesh_named_axes[i];
            return mesh_axes_names[i];
        }
    return NULL;
}

Phrase mesh_axes_text(MeshAxes axes) {
    Phrase list = {""};
    for (const char *name; (name = mesh_take_name(&axes));)
        phrase_append(&list, "%s%s", *list.text ? ", " : "", name);
    return list;
}

Phrase mesh_text(Mesh mesh) {
    Phrase text = phrase("tp %d, dp %d", mesh_size(mesh, AXES_TP), mesh_size(mesh, AXES_DP));
    if (mesh_size(mesh, AXES_EP) > 1)
        phrase_append(&text, ", ep %d", mesh_size(mesh, AXES_EP));
    return text;
}
