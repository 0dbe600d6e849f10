#include "base/mesh.h"

#include "tests/support/support.h"

Test(mesh, neighbouring_ranks_differ_along_tp) {
    Mesh mesh = mesh_of(3, 4);
    for (int rank = 0; rank < 12; rank++) {
        cr_expect_eq(mesh_index(mesh, AXES_TP, rank), rank % 3);
        cr_expect_eq(mesh_index(mesh, AXES_DP, rank), rank / 3);
        cr_expect_eq(mesh_index(mesh, AXES_ALL, rank), rank);
    }
}

Test(mesh, the_members_of_a_group_know_each_other_by_their_indices) {
    Mesh mesh = mesh_with_experts(3, 4, 2);
    for (MeshAxes axes = 0; axes < AXES_SETS; axes++)
        for (int rank = 0; rank < 12; rank++)
            for (int other = 0; other < 12; other++)
                cr_expect_eq(mesh_member(mesh, axes, rank, mesh_index(mesh, axes, other)) == other,
                             mesh_group(mesh, axes, rank) == mesh_group(mesh, axes, other));
}

Test(mesh, an_axis_of_one_rank_makes_no_other_groups) {
    cr_expect_eq(mesh_spanned(mesh_of(1, 4), AXES_ALL), AXES_DP);
    cr_expect_eq(mesh_spanned(mesh_of(1, 4), AXES_TP), 0);
}

Test(mesh, experts_are_divided_among_neighbouring_replicas) {
    Mesh mesh = mesh_with_experts(2, 6, 3);
    for (int rank = 0; rank < 12; rank++) {
        cr_expect_eq(mesh_index(mesh, AXES_DP, rank), rank / 2);
        cr_expect_eq(mesh_index(mesh, AXES_EP, rank), rank / 2 % 3);
        cr_expect_eq(mesh_index(mesh, AXES_EDP, rank), rank / 6);
    }
    cr_expect_str_eq(mesh_text(mesh).text, "tp 2, dp 6, ep 3");
    cr_expect_str_eq(mesh_axes_text(AXES_ALL).text, "tp, dp");
    cr_expect_str_eq(mesh_axes_text(AXES_ALL & ~AXES_EP).text, "tp, edp");
    cr_expect_eq(mesh_spanned(mesh_of(2, 6), AXES_EDP), AXES_DP);
}

Test(mesh, sizes_are_positive_and_within_the_limit) {
    cr_expect(mesh_is_valid(mesh_of(256, 256)));
    cr_expect_not(mesh_is_valid(mesh_of(256, 257)) || mesh_is_valid(mesh_of(-2, -2)) || mesh_is_valid(mesh_of(2, 0)));
}
