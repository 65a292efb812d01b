"""Pictures of MuJoCo models, against MuJoCo's own ray casting and values on paper."""

import mujoco
import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv

from refqd_mpi.tasks.drawing import video_of_joints, video_of_links
from refqd_mpi.tasks.drawing.camera import AXES, HEIGHT, WIDTH, Camera, follow
from refqd_mpi.tasks.drawing.limbs import colours_of_limbs
from refqd_mpi.tasks.drawing.raster import rasterise
from refqd_mpi.tasks.drawing.scene import Scene

RED = 'rgba="1 0 0 1"'
TURNED = 'euler="20 -10 30"'
HILLS = " ".join(map(str, np.random.default_rng(0).random(12)))
ASSETS = f"""<mesh name="wedge" vertex="0 0 0  1 0 0  0 .7 0  0 0 .5  .8 .6 .4"/>
<hfield name="hills" nrow="3" ncol="4" size=".8 .5 .2 .01" elevation="{HILLS}"/>"""
FLOOR = '<geom type="plane" size="1 1 .1"/>'


def model_of(world, more=""):
    text = f"<mujoco><asset>{ASSETS}</asset><worldbody>{world}</worldbody>{more}</mujoco>"
    return mujoco.MjModel.from_xml_string(text)


def posed(model, qpos=None):
    data = mujoco.MjData(model)
    data.qpos = model.qpos0 if qpos is None else qpos
    mujoco.mj_forward(model, data)
    return data


def picture(model, *poses):
    video = video_of_joints(model, np.array(poses or [model.qpos0]), 0.04)
    return np.array(video.draw(video.length - 1)).astype(int)


def reds(pixels):
    return pixels[..., 0] > pixels[..., 1:].max(axis=-1) + 40


def ball(radius=0.1, more="", colour=RED):
    """A grey speck inside gives the model two colours, so that it keeps its own."""
    geom = f'<geom size="{radius}" {colour}/><geom size="{radius / 10}"/>'
    return f'<body pos="0 0 {2 * radius}"><freejoint/>{geom}{more}</body>'


@pytest.mark.parametrize(
    "shape",
    [
        'size=".4"',
        'type="capsule" size=".2 .4"',
        'type="ellipsoid" size=".2 .6 .4"',
        'type="cylinder" size=".3 .4"',
        'type="box" size=".2 .5 .3"',
        'type="mesh" mesh="wedge"',
        'type="hfield" hfield="hills"',
        'type="plane" size=".6 .3 1" euler="70 0 20"',
    ],
)
def test_a_shape_lies_where_mujocos_rays_meet_it(shape):
    model = model_of(f'<geom pos=".1 0 .1" {shape} {"" if "euler" in shape else TURNED}/>')
    data, camera = posed(model), Camera(np.zeros(3), 0.005)
    surfaces, *_ = Scene(model, data, camera.pixel).surfaces(data, camera)
    middle = np.array([WIDTH, HEIGHT, 0]) / 2
    corners = (AXES @ surfaces.vertices / camera.pixel + middle[:, None])[:, surfaces.faces]
    colours = np.full((corners.shape[2], 4), 255, np.uint8)
    layer = rasterise(corners, colours, (WIDTH, HEIGHT), whole=True)
    ours, theirs = [], []
    for row, column in np.mgrid[:HEIGHT:9, :WIDTH:9].reshape(2, -1).T:
        eye = camera.pixel * ([column + 0.5, row + 0.5, 1000] - middle) @ AXES
        distance = mujoco.mj_ray(model, data, eye, -AXES[2], None, True, -1, None)
        theirs.append(1000 - distance / camera.pixel if distance >= 0 else np.nan)
        ours.append(layer.nearness[row, column] if layer.colours[row, column, 3] else np.nan)
    seen = ~(np.isnan(ours) & np.isnan(theirs))
    errors = np.abs(np.subtract(ours, theirs))[seen]
    # A round shape's facets lie up to 2 pixels inside it, and more along a grazing ray.
    is_round = not any(kind in shape for kind in ("box", "mesh", "hfield", "plane"))
    # The rays also meet a height field's sides, which are not drawn.
    share = 0.7 if "hfield" in shape else 0.9 if is_round else 1
    assert seen.sum() > 100 and np.mean(errors < (5 if is_round else 0.1)) >= share


@pytest.mark.parametrize("radius", [0.025, 1.0])
def test_the_camera_fits_and_follows_a_robot_of_any_size(radius):
    model = model_of(FLOOR + ball(radius))
    far = model.qpos0 + np.r_[1003 * radius, -70 * radius, np.zeros(5)]
    here, there = picture(model), picture(model, model.qpos0, far)
    rows, columns = np.nonzero(reds(there))
    np.testing.assert_allclose([rows.mean(), columns.mean()], [HEIGHT / 2, WIDTH / 2], atol=3)
    assert 0.4 < np.ptp(rows) / HEIGHT < 0.8
    # The floor goes on past its drawn size, and its squares have moved.
    corner = np.s_[-100:, :100]
    assert np.abs(here - there)[corner].max() > 15 and np.ptp(there[corner], axis=2).max() < 3


def test_the_camera_leaves_out_a_ball_that_rolls_away():
    arm = '<body pos="5 0 1"><joint name="j"/><geom size=".3"/></body>'
    model = model_of(ball() + arm, '<actuator><motor joint="j"/></actuator>')
    (camera,) = follow(model, [posed(model)], 0.04)
    np.testing.assert_allclose(camera.focus, [5, 0, 1])


@pytest.mark.parametrize(
    ("hidden", "is_shown"),
    [('group="2"', True), ('group="3"', False), ('material="clear"', False)],
)
def test_groups_and_materials_hide_what_the_viewer_hides(hidden, is_shown):
    colour = "" if "material" in hidden else RED
    shell = f'<geom size=".12" {colour} {hidden}/>'
    clear = '<asset><material name="clear" rgba="1 0 0 0"/></asset>'
    pixels = picture(model_of(ball(0.1, shell, 'rgba="0 0 1 1"'), clear))
    assert reds(pixels).any() == is_shown == (pixels[HEIGHT // 2, WIDTH // 2].argmax() == 0)


def test_limbs_of_one_colour_are_told_apart_and_a_tendon_is_drawn():
    legs = "".join(
        f'<body pos="{x} 0 0"><joint/><geom size=".1"/><site name="s{x}" pos="0 0 .3"/></body>'
        for x in (-1, 1)
    )
    cord = f'<spatial width=".02" {RED}><site site="s-1"/><site site="s1"/></spatial>'
    pixels = picture(model_of(ball(0.1, legs, ""), f"<tendon>{cord}</tendon>"))
    rows, columns = np.nonzero(reds(pixels) & (pixels[..., 1] < 40))
    assert np.ptp(columns) > WIDTH / 3
    # The legs lie straight below the tendon's ends.
    ends = [(rows[end] + 45, columns[end]) for end in (columns.argmin(), columns.argmax())]
    assert [pixels[end].argmax() for end in ends] == [2, 0]  # Blue and amber.


def link(*inner, colour=""):
    return f'<body pos=".3 0 0"><joint/><geom size=".1" {colour}/>{"".join(inner)}</body>'


def test_each_leg_has_one_hue_down_to_its_toes():
    leg = link(link(link(), link()))
    colours = colours_of_limbs(model_of(link(leg, leg, leg)))
    trunk, legs = colours[1], colours[2:].reshape(3, 4, 3)
    hues = rgb_to_hsv(legs)[..., 0]
    assert np.ptp(trunk) < 0.05 and np.ptp(hues, axis=1).max() < 1e-6
    assert np.diff(np.sort(hues[:, 0])).min() > 0.1
    assert (legs[:, 1].sum(axis=1) > legs[:, 0].sum(axis=1) + 0.2).all()  # The knee shows.


def test_a_model_keeps_its_colours_if_they_tell_limbs_apart_or_on_request():
    def shows_red(video):
        pixels = np.array(video.draw(0)).astype(int)
        return (reds(pixels) & (pixels[..., 1] < 40)).any()

    for other, is_kept in ((RED, False), ('rgba="0 1 0 1"', True)):
        model = model_of(link(link(colour=RED), link(colour=f'pos="0 0 .3" {other}')))
        video = video_of_joints(model, model.qpos0[None], 0.04)
        assert (shows_red(video), shows_red(video.in_own_colours())) == (is_kept, True)


@pytest.mark.parametrize("speck", ["", '<geom size=".005"/>'])
def test_a_body_with_nothing_to_see_is_drawn_by_the_hidden_geoms_that_collide(speck):
    def body(geoms):
        return picture(model_of(f"<body><freejoint/>{speck}{geoms}</body>"))

    ghost = '<geom type="box" size=".1 .1 .1" contype="0" conaffinity="0" {}/>'
    hidden = body('<geom size=".1" group="3"/>' + ghost.format('group="5"'))
    np.testing.assert_array_equal(
        hidden, body('<geom size=".1"/>' + ghost.format('rgba="0 0 0 0"'))
    )
    assert hidden[HEIGHT // 2, WIDTH // 2].max() < 170 < hidden[-1, 0].min()


def test_stills_are_close_at_one_scale_and_say_when_and_where():
    model = model_of(FLOOR + ball())
    poses = model.qpos0 + np.c_[:11] * np.eye(7)[0] / 2
    stills = video_of_joints(model, poses, 0.04).stills([0, 10])
    assert [label for _, label in stills] == ["0.00 s\nx = 0.00 m", "0.40 s\nx = 5.00 m"]
    first, last = (reds(np.array(still).astype(int)) for still, _ in stills)
    assert first.sum() == pytest.approx(last.sum(), rel=0.01) and first.any(axis=1).mean() > 0.55
    assert not (first[[0, -1]].any() or first[:, [0, -1]].any())


def test_a_robot_shows_through_a_wall_and_has_a_shadow():
    model = model_of(FLOOR + ball())
    clear = picture(model)
    below = HEIGHT // 2 + int(0.2 * -AXES[1, 2] / follow(model, [posed(model)], 1)[0].pixel)
    assert clear[min(below, HEIGHT - 1), WIDTH // 2].max() < 190 < clear[-1, 0].min()
    wall = '<geom type="box" size="9 .1 9" pos="0 -1 0" rgba="0 0 0 1"/>'
    walled = picture(model_of(FLOOR + wall + ball()))
    middle = HEIGHT // 2, WIDTH // 2
    assert reds(walled)[middle] and walled[middle][0] < 0.7 * clear[middle][0]


def test_links_give_the_picture_that_joints_do_and_a_blow_up_stands_still():
    limb = '<body pos=".2 0 0"><joint/><geom type="box" size=".1 .02 .05" pos=".1 0 .1" '
    model = model_of(FLOOR + ball(0.1, f"{limb}{TURNED}/></body>"))
    data = posed(model, [1, 2, 0.5, 0.8, 0.6, 0, 0, 1])
    by_links = video_of_links(model, data.xpos[None, 1:], data.xquat[None, 1:], 0.04).draw(0)
    by_joints = picture(model, data.qpos, data.qpos * 1e30, data.qpos * np.nan)
    assert np.mean(np.abs(by_joints - by_links) > 2) < 1e-3
